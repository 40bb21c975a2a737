"""ZeRO stages 1 to 3 on the real engine, against one plain process."""

from functools import cache, partial
from importlib import import_module

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.distributed_scenarios import (
    OPTIMIZERS,
    WIDTH,
    Net,
    assert_same_log,
    assert_same_state,
    by_tokens,
    samples,
    saved_state,
    token_loss,
    train,
    trainer,
)
from support.zero import STAGES, assert_ran, run_cases, zero
from torch import nn
from torch.utils.checkpoint import checkpoint

import surefoot
from surefoot.folder.folder import RunFolder

pytestmark = pytest.mark.xdist_group("deepspeed")

SCENARIOS = ["accumulation", "dropout", "tied", "submodules", "empty", "batch_loss"]


def events(folder, kind):
    return [event["step"] for event in RunFolder(folder).events.read() if event["event"] == kind]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("deepspeed")


# The shared scenarios


def optimizer_for(size, stage):
    """Each stage, and each number of processes, meets both."""
    return list(OPTIMIZERS)[(size + stage) % 2]


@cache
def scenarios_on(root, size):
    cases = {}
    for scenario in SCENARIOS:
        for stage in STAGES if size > 1 else (1, 2):
            strategy = zero(stage) if size > 1 else "single"
            optimizer = optimizer_for(size, stage)
            name = f"{scenario}-{size}-{stage if size > 1 else optimizer}"
            cases[name] = partial(train, root / name, scenario, strategy, optimizer, steps=5)
    return run_cases(size, root, cases)


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_matches_one_process(root, size, stage, scenario):
    scenarios_on(root, 1)
    name, reference = f"{scenario}-{size}-{stage}", f"{scenario}-1-{optimizer_for(size, stage)}"
    ranks = scenarios_on(root, size)[name]
    assert_ran(ranks)
    assert ranks == [ranks[0]] * size
    assert_same_state(root / name, root / reference)
    assert_same_log(root / name, root / reference)


@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_each_process_writes_its_own_partition(root, size):
    scenarios_on(root, size)
    for stage in STAGES:
        manifest = RunFolder(root / f"accumulation-{size}-{stage}").resolve("last")
        for entry in ("model/", "optimizer/"):
            records = [each for name, each in manifest.tensors.items() if name.startswith(entry)]
            pieces = [piece for each in records if each.shape for piece in each.pieces]
            counts = [sum(p.stop - p.start for p in pieces if p.file == f) for f in manifest.files]
            assert len(counts) == size
            assert max(counts) < 1.2 / size * sum(counts)


# Awkward models, DeepSpeed's options, and the guard


class Attentive(Net):
    """It has a parameter of no dimensions, a frozen layer, and one that is used from outside."""

    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, 2, batch_first=True)
        self.temperature = nn.Parameter(torch.tensor(1.5))
        self.body[0].requires_grad_(False)

    def get_extra_state(self):
        return {"version": 1}

    def set_extra_state(self, state):
        assert state == {"version": 1}


def attending(model, batch):
    hidden = model.body(model.embed(batch[0]))
    hidden = hidden + model.attention(hidden, hidden, hidden)[0]
    logits = F.linear(hidden, model.head.weight, model.head.bias) / model.temperature
    return token_loss(logits, batch[1])


def as_tuple(model, batch):
    loss = by_tokens(model, batch)
    return loss.value.reshape(1), {"note": None, **loss.stats}, loss.weight


def reentrant(model, batch):
    hidden = checkpoint(model.body, model.embed(batch[0]), use_reentrant=True)
    return token_loss(model.head(hidden), batch[1])


BAD = {1: 5, 2: 0}  # by step


def with_a_bad_sample(model, batch, info):
    """One process meets a NaN loss, and later one meets a finite loss with a NaN gradient."""
    loss = by_tokens(model, batch)
    holds_the_sample = info.training and BAD.get(info.step) in batch[2].tolist()
    if holds_the_sample and info.step == 1:
        loss.value = loss.value * torch.nan
    if holds_the_sample and info.step == 2:
        loss.value = loss.value + (loss.value * 0).sqrt()
    return loss


class Spoilt(torch.optim.AdamW):
    """Its fourth update writes an infinity into the weights, unless that step is skipped."""

    now = 0

    def step(self):
        super().step()
        for group in self.param_groups if Spoilt.now == 3 else ():
            for parameter in group["params"]:
                parameter.data[:1] = torch.inf


def telling_the_step(model, batch, info):
    Spoilt.now = info.step
    return by_tokens(model, batch)


def with_a_spike(model, batch, info):
    loss = by_tokens(model, batch)
    loss.value = loss.value * (100 if info.training and info.step == 11 else 1)
    return loss


class Clamp:
    def after_step(self, trainer, values):
        with torch.no_grad():
            trainer.model.head.weight.clamp_(-0.2, 0.2)


OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
UNTESTED = {"config": {"zero_allow_untested_optimizer": True}}
SPLIT = {"micro_batch_size": 2}
# The stages, their options, and the Trainer's.
CASES = {
    # Adam would turn the rounding errors in the keys' bias, whose gradient is 0, into steps.
    "attention": ((2, 3), {}, {"model": Attentive, "loss_fn": attending, "optimizer": "sgd"}),
    "tuple": ((3,), {}, {"loss_fn": as_tuple}),
    "checkpointing": ((3,), {}, {"activation_checkpointing": True}),
    "reentrant": ((2,), {}, {"loss_fn": reentrant}),
    "largest": ((2,), {}, {"clip_norm": 0.05, "clip_norm_type": "inf"}),
    "schedule": (
        (1, 3),
        {},
        {"scheduler": {"name": "OneCycleLR", "max_lr": 0.01, "total_steps": 9}},
    ),
    "adagrad": ((2, 3), {}, {"optimizer": {"name": "Adagrad", "eps": 1e-3}, "scheduler": "cosine"}),
    "nadam": ((2,), {}, {"optimizer": {"name": "NAdam", "eps": 1e-6}}),
    "clamped": ((2,), {}, {"callbacks": [Clamp()]}),
    "reordered": ((2,), {"round_robin_gradients": True, "parameter_alignment": True}, {}),
    "unbucketed": ((2,), {"contiguous_gradients": False, "reduce_scatter": False}, SPLIT),
    "overlap": ((1, 2), {"overlap_comm": True}, SPLIT),
    "sub_groups": ((3,), {"sub_group_size": 60, "offload_param": {"device": "cpu"}}, {}),
    "nan": (STAGES, {}, {"loss_fn": with_a_bad_sample, **SPLIT}),
    "offload": (STAGES, OFFLOAD, {"loss_fn": with_a_bad_sample, "clip_norm": 0.3, **SPLIT}),
    "rollback": (
        (2, 3),
        UNTESTED,
        {"loss_fn": telling_the_step, "optimizer": partial(Spoilt, eps=1e-6), "save_every": 2},
    ),
    "spike": ((2,), {}, {"loss_fn": with_a_spike, "spike": {"window": 2}, "save_every": 4}),
}


def in_two_starts(folder, strategy, changes):
    steps = 13 if "spike" in changes else 5
    if "scheduler" in changes:
        return train(folder, strategy=strategy, steps=steps, **changes)
    train(folder, strategy=strategy, steps=2, **changes)
    return train(folder, strategy=strategy, steps=steps, **changes)


@cache
def awkward(root):
    alone, together = {}, {}
    for case, (stages, options, changes) in CASES.items():
        alone[case] = partial(in_two_starts, root / case, "single", changes)
        for stage in stages:
            name = f"{case}-{stage}"
            together[name] = partial(in_two_starts, root / name, zero(stage, **options), changes)
    return run_cases(1, root, alone) | run_cases(2, root, together)


@pytest.mark.parametrize(("case", "stage"), [(c, s) for c in CASES for s in CASES[c][0]])
@pytest.mark.slow
def test_awkward_cases_match_one_process(root, case, stage):
    folder, reference = root / f"{case}-{stage}", root / case
    assert_ran(awkward(root)[case] + awkward(root)[folder.name])
    assert_same_state(folder, reference)
    assert_same_log(folder, reference)
    assert events(folder, "skip") == events(reference, "skip")
    if case in ("nan", "offload"):
        assert len(events(folder, "skip")) == 2
    if case in ("rollback", "spike"):
        assert events(folder, "rollback")


# Sixteen bits


def halved(folder, name, stage, steps):
    # It asks for fast fp16 kernels, which few CPUs have. Slow ones will do here.
    import_module("deepspeed").get_accelerator().is_fp16_supported = lambda: True
    config = {"bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto"}}
    if stage == 2:
        config["data_types"] = {"grad_accum_dtype": "fp32"}
    strategy = zero(stage, config=config)
    seen = set()

    def loss_fn(model, batch):
        seen.add(str(model.head.bias.dtype))
        return token_loss(model(batch[0]).float(), batch[1])

    for total in steps:
        made = trainer(folder, "tokens", strategy, "sgd", precision=name, loss_fn=loss_fn)
        made.fit(samples(), steps=total)
    torch.testing.assert_close(
        made.model.state_dict(), surefoot.load_weights(folder), rtol=0, atol=0
    )
    return sorted(seen)


HALVES = [("bf16", 2), ("bf16", 3), ("fp16", 1)]


@cache
def sixteen(root):
    cases = {
        f"{name}-{stage}-{len(steps)}": partial(
            halved, root / f"{name}-{stage}-{len(steps)}", name, stage, steps
        )
        for name, stage in HALVES
        for steps in ([5], [3, 5])
    }
    return run_cases(2, root, cases)


@pytest.mark.parametrize(("name", "stage"), HALVES)
def test_sixteen_bit_weights_are_saved_in_float32_and_resume_exactly(root, tmp_path, name, stage):
    straight, resumed = (root / f"{name}-{stage}-{starts}" for starts in (1, 2))
    ranks = sixteen(root)[straight.name] + sixteen(root)[resumed.name]
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}[name]
    assert ranks == [[str(dtype)]] * 4
    assert_same_state(resumed, straight, within=0)
    weight = saved_state(straight)["model/head.weight"]
    assert weight.dtype == torch.float32
    assert not torch.equal(weight, weight.to(dtype).float())
    train(tmp_path, "tokens", "single", "sgd", precision=name, steps=5)
    assert_same_state(straight, tmp_path, within=0.02)


def test_autocast_and_fp16_overflows_go_as_on_one_process(tmp_path):
    def loss_fn(model, batch):
        logits = model(batch[0])
        assert logits.dtype == torch.float16
        return token_loss(logits.float() * 8, batch[1])

    options = {"optimizer": "sgd", "precision": "fp16", "loss_fn": loss_fn, "micro_batch_size": 4}
    alone = train(tmp_path / "alone", **options)
    cases = {str(s): partial(train, tmp_path / str(s), strategy=zero(s), **options) for s in (2, 3)}
    assert alone["loss_scale"] < 2**16
    for stage, ranks in run_cases(2, tmp_path, cases).items():
        assert_ran(ranks)
        assert ranks[0]["loss_scale"] == alone["loss_scale"]
        assert_same_state(tmp_path / stage, tmp_path / "alone", within=0.02)


# Around a fit


class LookBack:
    """It evaluates other weights in the middle of training, which must not disturb it."""

    def __init__(self):
        self.losses = []

    def after_step(self, trainer, values):
        if trainer.step == 4:
            self.losses += [trainer.evaluate(samples(5), which=w)["loss"] for w in (2, None)]


def life(folder, strategy):
    linear, look = F.linear, LookBack()
    options = {"best": "max:loss", "eval_every": 2, "save_every": 2, "background_save": False}
    made = trainer(folder, "tied", strategy, callbacks=[look], **options)
    modules = [set(vars(module)) for module in made.model.modules()]
    found = [made.evaluate(samples(5))["loss"]]
    assert not folder.exists()
    for steps in (5, 6, 6):  # extended, then finished
        made.fit(samples(), samples(5), steps=steps)
        weights = surefoot.load_weights(folder)
        torch.testing.assert_close(made.model.state_dict(), weights, rtol=0, atol=0)
    for which in ("best", None):
        found.append(made.evaluate(samples(5), which=which)["loss"])
        found += [row.sum().item() for row in made.predict(samples(5), which=which)]

    assert made.model.head.weight is made.model.embed.weight
    assert [set(vars(module)) for module in made.model.modules()] == modules
    assert not any(vars(p) for p in made.model.parameters())
    assert F.linear is linear
    by_tokens(made.model, torch.utils.data.default_collate(samples(2))).value.backward()
    return [*found, *look.losses, made.model.head.weight.grad.norm().item(), dist.is_initialized()]


@pytest.mark.parametrize("size", [1, 2])
def test_evaluation_and_prediction_before_during_and_after_a_fit(tmp_path, size):
    *wanted, _ = life(tmp_path / "alone", "single")
    assert wanted[1] != wanted[7], "the best weights are not the last"
    strategies = {"partitioned": zero(3)}
    if size > 1:
        strategies |= {"shared": zero(2), "copied": zero(2, **OFFLOAD)}
    cases = {name: partial(life, tmp_path / name, each) for name, each in strategies.items()}
    for name, ranks in run_cases(size, tmp_path, cases).items():
        assert_ran(ranks)
        for *found, has_group in ranks:
            assert found == pytest.approx(wanted, rel=1e-4, abs=1e-4)
            assert has_group == (size > 1)
        assert_same_state(tmp_path / name, tmp_path / "alone")
