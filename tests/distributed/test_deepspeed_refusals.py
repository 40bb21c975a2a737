"""What ZeRO cannot do is refused, at the start or at first sight, before any wrong update."""

import json
import sys
from functools import partial

import pytest
import torch
from support.distributed import Job
from support.distributed_scenarios import (
    VOCABULARY,
    WIDTH,
    Net,
    by_tokens,
    samples,
    token_loss,
    train,
    trainer,
)
from support.zero import assert_ran, assert_refused, forking, run_cases, zero
from torch import nn
from torch.utils.checkpoint import checkpoint

import surefoot
from surefoot.engines.deepspeed import layout
from surefoot.strategies import make_strategy

pytestmark = pytest.mark.xdist_group("deepspeed")


def zero_section(**settings):
    return {"config": {"zero_optimization": settings}}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"stage": 0}, 'For no ZeRO, use strategy="ddp"'),
        ({"stage": "2"}, "must be 1, 2 or 3"),
        ({"stage": 2, **zero_section(stage=3)}, "Give the stage once"),
        ({"config": "absent.json"}, "absent.json cannot be read"),
        ({"config": [1]}, "not a list"),
        ({"config": {"zero_optimization": True}}, "must be a dict"),
        ({"config": {"train_batch_size": 8}}, "train_batch_size: use batch_size"),
        ({"config": {"gradient_clipping": 1.0}}, "gradient_clipping: use clip_norm"),
        ({"config": {"optimizer": {"type": "Adam"}}}, "optimizer: use optimizer"),
        ({"config": {"scheduler": {"type": "WarmupLR"}}}, "scheduler: use scheduler"),
        ({"config": {"torch_autocast": {"enabled": True}}}, "use precision"),
        ({"config": {"tensor_parallel": {"autotp_size": 2}}}, "autotp_size=2"),
        ({"config": {"bf16": {"bf16_master_weights_and_grads": True}}}, "another precision"),
        (zero_section(offload_optimizer={"device": "nvme"}), "device='nvme'"),
        (zero_section(offload_optimizer={"device": "cpu", "ratio": 0.5}), "ratio=0.5"),
        (zero_section(zenflow={}), "zenflow"),
    ],
)
def test_a_config_is_checked_before_anything_starts(options, words):
    with pytest.raises(surefoot.SurefootError) as caught:
        make_strategy({"name": "deepspeed", **options})
    assert words in str(caught.value)


def test_a_missing_package_gives_its_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    with pytest.raises(surefoot.SurefootError, match=r"\.\[deepspeed\]"):
        train(tmp_path, strategy="deepspeed")


def test_a_config_file_written_for_transformers_is_used(tmp_path):
    config = {
        "fp16": {"enabled": "auto", "loss_scale": 0, "initial_scale_power": 16},
        "bf16": {"enabled": "auto"},
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
        **dict.fromkeys(("train_batch_size", "gradient_clipping"), "auto"),
    }
    config["zero_optimization"]["reduce_bucket_size"] = "auto"
    (file := tmp_path / "zero.json").write_text(json.dumps(config))

    def work():
        sizes = []

        def loss_fn(model, batch):
            sizes.append(sum(p.numel() for p in model.parameters()))
            return by_tokens(model, batch)

        strategy = {"name": "deepspeed", "config": file}
        train(tmp_path / "run", strategy=strategy, loss_fn=loss_fn, steps=1)
        return sizes[0]

    assert run_cases(1, tmp_path, {"case": work})["case"] == [0]


def changed(change):
    def build():
        net = Net()
        change(net)
        return net

    return {"model": build}


def hide_the_head(module, state, prefix, metadata):
    del state["head.bias"]


class Unknown(torch.optim.SGD):
    pass


class Factored(torch.optim.SGD):
    def step(self):
        for parameter in (p for group in self.param_groups for p in group["params"]):
            self.state[parameter]["rows"] = torch.ones(3)


def by_rank(model, batch):
    first, second = model.body if torch.distributed.get_rank() else reversed(model.body)
    return token_loss(model.head(second(first(model.embed(batch[0])))), batch[1])


def dropping_a_block(model, batch, info):
    skips = info.step == 2 and torch.distributed.get_rank() == 1
    hidden = model.body[0](model.embed(batch[0]))
    return token_loss(model.head(hidden if skips else model.body[1](hidden)), batch[1])


def hiding_an_unused_block(model, batch):
    hidden = checkpoint(model.body[0], model.embed(batch[0]), use_reentrant=True)
    return token_loss(model.head(hidden), batch[1])


def sometimes_constant(model, batch):
    loss = by_tokens(model, batch)
    return surefoot.Loss(torch.zeros(()), weight=0) if torch.distributed.get_rank() else loss


def with_own_backward(model, batch):
    by_tokens(model, batch).value.backward()
    return by_tokens(model, batch)


def with_penalty(model, batch):
    loss = by_tokens(model, batch)
    loss.value = loss.value + 0.01 * sum(p.square().sum() for p in model.parameters())
    return loss


class Shrink:
    def after_step(self, trainer, values):
        with torch.no_grad():
            trainer.model.head.bias.mul_(0.5)


def sgd(groups):
    return {"optimizer": lambda parameters: torch.optim.SGD(groups(parameters), lr=0.1)}


def config(stage=2, **sections):
    return {"strategy": zero(stage, config=sections)}


def sharing_state():
    net = Net()
    return {"model": net, "state": {"head": net.head}}


SPARSE = nn.Embedding(VOCABULARY, WIDTH, sparse=True)
WIDE_SUMS = {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}
# The Trainer's options, and the words of the refusal.
REFUSED = {
    "phases": ({"scenario": "phases"}, "cannot train in phases"),
    "elastic": ({"elastic_bits": True, "micro_batch_size": 2}, "elastic_bits=True works with"),
    "adafactor": ({"optimizer": {"name": "Adafactor"}}, "Adafactor needs them whole"),
    "unknown optimizer": ({"optimizer": Unknown}, "zero_allow_untested_optimizer"),
    "factored": ({"optimizer": Factored, **config(zero_allow_untested_optimizer=True)}, "'rows'"),
    "left out": (sgd(lambda p: p[1:]), "embed.weight breaks that"),
    "empty group": (sgd(lambda p: [{"params": p}, {"params": []}]), "group 1 has nothing"),
    "sparse": (changed(lambda net: setattr(net, "embed", SPARSE)), "sparse=False"),
    "double": (changed(nn.Module.double), "ZeRO updates float32"),
    "partitioned": (changed(lambda net: setattr(net.head.bias, "ds_id", 0)), "zero.Init"),
    "hidden": (changed(lambda net: net.register_state_dict_post_hook(hide_the_head)), "head.bias"),
    "state": (sharing_state(), "take it out of state="),
    "precision": (config(bf16={"enabled": True}), 'Pass precision="bf16"'),
    "wide sums": ({"precision": "bf16", **config(1, **WIDE_SUMS)}, "Use stage 2"),
    "mistyped": ({"strategy": zero(2, overlap_com=True)}, "overlap_com"),
    "unused, stage 1": ({"scenario": "unused", **config(1)}, "does not depend on"),
    "unused, stage 3": ({"scenario": "unused", **config(3)}, "Rank 1 calls rare where rank 0"),
    "unused later": ({"loss_fn": dropping_a_block}, "rank 1 does not depend on body.1.norm.weight"),
    "unused, hidden": ({"loss_fn": hiding_an_unused_block}, "does not depend on body.1"),
    "constant": ({"loss_fn": sometimes_constant}, "rank 1 does not depend on"),
    "order": ({"loss_fn": by_rank}, "in different orders"),
    "order, stage 3": ({"loss_fn": by_rank, **config(3)}, "calls body.0 where rank 0 calls body.1"),
    "own backward": ({"loss_fn": with_own_backward}, "outside the model's own backward"),
    "penalty": ({"loss_fn": with_penalty, **config(3)}, "while it was partitioned"),
    "changed weights": ({"callbacks": [Shrink()], "steps": 1, **config(3)}, "changed in place"),
}


def with_other_settings(folder):
    """A refused start gives the model back as it was."""
    train(folder, strategy=zero(3), steps=1)
    made = trainer(folder, strategy=zero(3), optimizer={"name": "AdamW", "lr": 0.5, "eps": 1e-6})
    before = {key: value.clone() for key, value in made.model.state_dict().items()}
    try:
        made.fit(samples(), steps=2)
    finally:
        torch.testing.assert_close(made.model.state_dict(), before, rtol=0, atol=0)


def after_uneven_updates(folder):
    train(folder, "unused", "ddp", steps=2)
    train(folder, "unused", zero(2), steps=3)


def with_another_layout(folder):
    by_group = layout.by_group
    layout.by_group = lambda engine, rank: by_group(engine, 1 - rank)
    try:
        train(folder, strategy=zero(2))
    finally:
        layout.by_group = by_group


STORIES = {
    with_other_settings: "optimizer.groups[0].lr was 0.01, and is now 0.5",
    after_uneven_updates: "different numbers of updates",
    with_another_layout: "lays out its partitions",
}
WORDS = {name: words for name, (_, words) in REFUSED.items()}
WORDS |= {story.__name__: words for story, words in STORIES.items()}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    root = tmp_path_factory.mktemp("refusals")
    cases = {
        name: partial(train, root / name, **{"strategy": zero(2), "steps": 4, **options})
        for name, (options, _) in REFUSED.items()
    }
    cases |= {story.__name__: partial(story, root / story.__name__) for story in STORIES}
    cases["afterwards"] = partial(train, root / "afterwards", strategy=zero(3), steps=1)
    return run_cases(2, root, cases)


@pytest.mark.parametrize("case", WORDS)
def test_every_process_is_told(outcomes, case):
    assert_refused(outcomes[case], WORDS[case])


def test_the_processes_can_train_after_all_those(outcomes):
    assert_ran(outcomes["afterwards"])


def test_a_rank_that_leaves_the_path_at_stage_3_ends_the_job(tmp_path):
    def work(rank):
        made = trainer(tmp_path / "run", strategy=zero(3), loss_fn=dropping_a_block, save_every=1)
        try:
            made.fit(samples(), steps=4)
        finally:
            print("unusable:", bool(made.model.head.weight.isnan().all()))

    with forking():
        job = Job(2, tmp_path, work)
    assert all(job.wait())
    assert "Rank 1 calls head where earlier passes called body.1" in job.output(1)
    assert "Rank 1" in job.output(0).splitlines()[-1]
    assert job.output().count("unusable: True") == 2
    assert surefoot.status(tmp_path / "run")["step"] == 2
