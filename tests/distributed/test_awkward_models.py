"""Models that break naive data parallelism: each matches one process, or is refused."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from support.distributed import on_ranks, run_cases
from support.distributed_scenarios import (
    LENGTH,
    VOCABULARY,
    WIDTH,
    Net,
    assert_same_state,
    by_tokens,
    samples,
    saved_state,
    token_loss,
    train,
    trainer,
    with_unused,
)
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

import surefoot
from surefoot.folder.folder import RunFolder
from surefoot.group import join


def layer_drop(model, batch):
    hidden = model.embed(batch[0])
    for block in model.body:
        hidden = block(hidden) if torch.rand(()) < 0.6 else hidden
    return token_loss(model.head(hidden), batch[1])


def dead_branch(model, batch):
    """Every process calls both blocks, but only some use the second's result."""
    first = model.body[0](model.embed(batch[0]))
    second = model.body[1](first)
    return token_loss(model.head(second if batch[2][0] % 2 else first), batch[1])


def inner_layer(model, batch):
    return token_loss(model.head(model.body[1].mix(model.body(model.embed(batch[0])))), batch[1])


def sometimes_constant(model, batch):
    return surefoot.Loss(torch.zeros(()), weight=0) if batch[2][0] % 2 else by_tokens(model, batch)


def reentrant(model, batch):
    """The head's gradient arrives twice in one backward pass."""
    hidden = model.body(model.embed(batch[0]))
    logits = sum(checkpoint(model.head, hidden * k, use_reentrant=True) for k in (1, 2))
    return token_loss(logits, batch[1])


def with_scalar():
    net = Net()
    net.temperature = nn.Parameter(torch.tensor(1.5))
    return net


def tempered(model, batch):
    return token_loss(model(batch[0]) / model.temperature, batch[1])


def with_shared_blocks():
    net = Net()
    net.body[1].mix.weight = net.body[0].mix.weight
    return net


def with_frozen_start():
    net = Net()
    net.embed.requires_grad_(False), net.body[0].requires_grad_(False)
    return net


def with_sparse_table():
    net = Net()
    net.embed = nn.Embedding(VOCABULARY, WIDTH, sparse=True)
    return net


def with_penalty(model, batch):
    loss = by_tokens(model, batch)
    penalty = sum(parameter.square().sum() for parameter in model.parameters())
    return surefoot.Loss(loss.value + 0.01 * penalty, weight=loss.weight)


def with_long_stats(model, batch):
    loss = by_tokens(model, batch)
    stats = {f"a stat with a long name, {number}": loss.value * number for number in range(12)}
    return surefoot.Loss(loss.value, weight=loss.weight, stats=stats)


CASES = {
    "layer_drop": {"loss_fn": layer_drop},
    "dead_branch": {"loss_fn": dead_branch},
    "inner_layer": {"loss_fn": inner_layer},
    "constant": {"loss_fn": sometimes_constant},
    "reentrant": {"loss_fn": reentrant},
    "scalar": {"model": with_scalar, "loss_fn": tempered, "clip_norm": 0.3},
    "shared_blocks": {"model": with_shared_blocks},
    "frozen": {"model": with_frozen_start},
    "checkpointing": {"activation_checkpointing": True, "loss_fn": layer_drop},
    "largest_gradient": {"clip_norm": 0.05, "clip_norm_type": "inf"},
    "long_stats": {"loss_fn": with_long_stats},
    "sparse": {"model": with_sparse_table, "optimizer": {"name": "SGD", "lr": 0.1}},
    "penalty": {"loss_fn": with_penalty},
    "adafactor": {"optimizer": {"name": "Adafactor", "lr": 0.01}},
}
REFUSED_BY_FSDP = {"sparse": "sparse=False", "penalty": '"blocks": False', "adafactor": "Adafactor"}
# Buckets of a few parameters each, so that they leave during the backward pass.
STRATEGIES = {"single": "single", "ddp": {"name": "ddp", "bucket_mb": 0.0004}, "fsdp": "fsdp"}


def decode(model, batch):
    """Like generation: how often the blocks run depends on the sample."""
    hidden = model.embed(batch[0])
    for _ in range(int(batch[2][0]) % 3):
        hidden = model.body(hidden)
    return hidden.sum((1, 2))


def decode_then_train(folder, strategy):
    made = trainer(folder, strategy=strategy, micro_batch_size=1)
    rows = [row.item() for row in made.predict(samples(5), decode)]
    made.fit(samples(), steps=1)
    return rows


def call_directly(folder, strategy):
    made = trainer(folder, strategy=strategy)
    made.evaluate(samples(1))
    return made.model(samples(1)[0][0][None]).shape


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root, results = tmp_path_factory.mktemp("awkward"), {}
    for name, strategy in STRATEGIES.items():
        cases = {
            case: partial(
                train, root / name / case, strategy=strategy, steps=4, micro_batch_size=2, **changes
            )
            for case, changes in CASES.items()
        }
        cases["decode"] = partial(decode_then_train, root / name / "decode", strategy)
        cases["direct"] = partial(call_directly, root / name / "direct", strategy)
        fp16 = {"precision": "fp16", "micro_batch_size": 2, "steps": 3}
        cases["fp16"] = partial(train, root / name / "fp16", strategy=strategy, **fp16)
        results[name] = run_cases(1 if name == "single" else 3, root, cases)
    return root, results


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", ["ddp", "fsdp"])
def test_matches_one_process_or_is_refused(runs, name, case):
    root, results = runs
    if name == "fsdp" and case in REFUSED_BY_FSDP:
        for result in results[name][case]:
            assert result["error"] == "SurefootError"
            assert REFUSED_BY_FSDP[case] in result["message"]
    else:
        assert results[name][case][0] == pytest.approx(results["single"][case][0], rel=1e-4)
        assert_same_state(root / name / case, root / "single" / case)


@pytest.mark.parametrize("name", ["ddp", "fsdp"])
def test_processes_may_decode_for_different_lengths(runs, name):
    root, results = runs
    for rows in results[name]["decode"]:
        assert rows == pytest.approx(results["single"]["decode"][0], rel=1e-4)
    assert_same_state(root / name / "decode", root / "single" / "decode")


def test_calling_a_sharded_model_directly_says_what_to_do(runs):
    assert "trainer.predict" in runs[1]["fsdp"]["direct"][0]["message"]
    assert runs[1]["ddp"]["direct"][0] == [1, LENGTH, VOCABULARY]


@pytest.mark.parametrize("name", ["ddp", "fsdp"])
def test_fp16_overflows_at_the_same_steps_as_on_one_process(runs, name):
    scales = [runs[1][each]["fp16"][0]["loss_scale"] for each in (name, "single")]
    assert scales[0] == scales[1]


def test_fsdp_as_one_unit_allows_any_use_of_parameters(runs, tmp_path):
    options = {"strategy": {"name": "fsdp", "blocks": False}, "steps": 4, "micro_batch_size": 2}
    on_ranks(2, tmp_path, lambda rank: train(tmp_path / "run", loss_fn=with_penalty, **options))
    assert_same_state(tmp_path / "run", runs[0] / "single" / "penalty")


def test_fsdp_fills_in_unused_gradients_where_torch_does_not(tmp_path):
    def work(rank):
        if hasattr(FSDPModule, "set_reduce_scatter_unused_params"):
            del FSDPModule.set_reduce_scatter_unused_params
        train(tmp_path / "run", "unused", "fsdp", loss_fn=with_unused, steps=4)

    on_ranks(2, tmp_path, work)
    train(tmp_path / "alone", "unused", steps=4)
    assert_same_state(tmp_path / "run", tmp_path / "alone")


def test_fsdp_saves_and_loads_only_each_processs_rows(tmp_path):
    def work(rank):
        DTensor.full_tensor = DTensor.redistribute = None
        for steps in (2, 3):
            train(tmp_path / "run", strategy="fsdp", steps=steps)

    on_ranks(2, tmp_path, work)
    tensors = RunFolder(tmp_path / "run").resolve("last").tensors
    large = [record for record in tensors.values() if len(record.shape) == 2]
    assert len(large) == 3 * 4  # weights, and two moments
    assert all(len({piece.file for piece in record.pieces}) == 2 for record in large)


def test_ddp_talks_once_a_step_and_not_for_each_micro_batch(tmp_path):
    class Counter:
        def __init__(self):
            self.counts = []

        def __call__(self, model, batch):
            groups = dist.distributed_c10d._world.pg_map
            self.counts.append(sum(each._get_sequence_number_for_group() for each in groups))
            return by_tokens(model, batch)

    def work(rank):
        counter = Counter()
        made = trainer(tmp_path / "run", loss_fn=counter, batch_size=4, micro_batch_size=1)
        made.fit(samples(), steps=5)
        counts = counter.counts[2:]  # the first step follows a save, and is also recorded
        return [count - counts[0] for count in counts]

    # The gradients, which of them were used, the losses, and any request to save or stop.
    assert on_ranks(2, tmp_path, work) == [[0, 0, 4, 4, 8, 8, 12, 12]] * 2


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_buffers_stay_equal_so_that_a_resume_keeps_its_bits(tmp_path, strategy):
    def build():
        net = Net()
        net.norm = nn.BatchNorm1d(WIDTH)
        return net

    def loss_fn(model, batch):
        hidden = model.embed(batch[0]) + model.norm.running_mean.clone()
        return token_loss(model.head(model.body(model.norm(hidden.mT).mT)), batch[1])

    def work(rank):
        for name, steps in (("straight", 4), ("resumed", 2), ("resumed", 4)):
            train(tmp_path / name, strategy=strategy, model=build, loss_fn=loss_fn, steps=steps)

    on_ranks(3, tmp_path, work)
    assert saved_state(tmp_path / "resumed")["model/norm.num_batches_tracked"] == 4
    assert_same_state(tmp_path / "resumed", tmp_path / "straight", within=0)


def test_processes_that_build_different_models_are_told(tmp_path):
    def differing():
        return train(tmp_path / "run", model=lambda: Net(spares=join().rank == 1))

    for result in run_cases(2, tmp_path, {"case": differing})["case"]:
        assert "rank 0 has nothing where rank 1 has rare.weight" in result["message"]


def test_a_parameter_in_a_batch_loss_itself_counts_once(tmp_path):
    def contrast(name, **options):
        torch.manual_seed(0)
        net = with_scalar()
        whole = surefoot.BatchLoss(
            lambda model, batch: (model(batch[0]).mean(1), batch[1][:, 0]),
            lambda logits, labels: nn.functional.cross_entropy(logits / net.temperature, labels),
        )
        options |= {"model": net, "loss_fn": whole, "optimizer": "sgd", "micro_batch_size": 4}
        train(tmp_path / name, steps=4, **options)

    engines = {"ddp": {}, "fsdp": {"strategy": "fsdp"}, "elastic": {"elastic_bits": True}}
    on_ranks(3, tmp_path, lambda rank: [contrast(name, **each) for name, each in engines.items()])
    on_ranks(1, tmp_path, lambda rank: contrast("alone", elastic_bits=True))
    for name in engines:
        assert_same_state(tmp_path / name, tmp_path / "alone", within=1e-5 * (name != "elastic"))


def test_a_saved_buffer_that_grows_on_one_process_is_refused(tmp_path):
    def build():
        net = Net()
        net.register_buffer("cache", torch.ones(4))
        return net

    def growing(grower, model, batch):
        model.cache = torch.ones(8 if join().rank == grower else 4)
        return by_tokens(model, batch)

    cases = {
        name: partial(train, tmp_path / name, strategy=name, model=build, loss_fn=loss_fn)
        for name, loss_fn in (("ddp", partial(growing, 1)), ("fsdp", partial(growing, 0)))
    }
    for ranks in run_cases(2, tmp_path, cases).values():
        assert all("buffer cache now has different shapes" in each["message"] for each in ranks)
