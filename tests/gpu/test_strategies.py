"""Each strategy with a GPU for each process."""

import pytest
import torch
import torch.distributed.fsdp  # slow to import, so once here and not in each fork
import torch.nn.functional as F
from support.distributed import on_ranks
from support.distributed_scenarios import (
    Net,
    assert_same_log,
    assert_same_state,
    samples,
    saved_state,
    train,
    trainer,
)
from support.gpus import WaitsByStep, host_waits, needs, packages
from support.processes import Child
from support.training import At, Crash
from support.zero import zero

import surefoot
from surefoot.folder.folder import RunFolder

pytestmark = needs(2)

# An engine's variants share their processes, which take long to import it.
ENGINES = {
    "ddp": [{"strategy": "ddp"}, {"strategy": "ddp", "elastic_bits": True}],
    "fsdp": [{"strategy": "fsdp"}, {"strategy": "fsdp", "activation_checkpointing": True}],
    "deepspeed": [{"strategy": zero(1)}, {"strategy": zero(3)}],
}
DEEPSPEED = packages("deepspeed>=0.20.3,<0.21")
ON_GPU = {"device": "auto", "deterministic": True, "steps": 4, "save_every": 2}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """With dropout, whose draws depend on the micro-batch and not on who computes it."""
    folder = tmp_path_factory.mktemp("alone")
    assert Child(train, folder, "dropout", "single", **ON_GPU).wait() == 0
    return folder


@pytest.mark.parametrize("engine", ["ddp", "fsdp", pytest.param("deepspeed", marks=DEEPSPEED)])
def test_it_trains_as_one_gpu_does_and_resumes_to_the_same_bits(tmp_path, alone, engine):
    def check(straight, resumed, **options):
        train(straight, "dropout", **options)
        with pytest.raises(Crash):
            train(resumed, "dropout", callbacks=[At(4)], **options)
        train(resumed, "dropout", **options)
        assert "cuda (" in str(RunFolder(straight).read_info())
        assert_same_state(resumed, straight, within=0)
        states = saved_state(straight), saved_state(alone)
        torch.testing.assert_close(*states, rtol=0, atol=1e-4, check_device=False)
        assert_same_log(straight, alone)

    def work(rank):
        for n, options in enumerate(ENGINES[engine]):
            check(tmp_path / f"straight{n}", tmp_path / f"resumed{n}", **ON_GPU, **options)
        return torch.cuda.current_device()

    assert on_ranks(2, tmp_path, work) == [0, 1]


@DEEPSPEED
def test_zero_3_over_gloo_alone_is_refused(tmp_path):
    def work(rank):
        torch.distributed.init_process_group("gloo")
        with pytest.raises(surefoot.SurefootError, match="cuda:nccl"):
            train(tmp_path / "run", strategy=zero(3), device="auto")

    on_ranks(2, tmp_path, work)


def test_how_often_a_step_under_ddp_waits(tmp_path):
    def loss_fn(model, batch):
        return F.cross_entropy(model(batch[0])[:, 0], batch[1][:, 0])

    def model():
        net = Net()
        net.embed.requires_grad_(False)
        return net

    def count(name, **options):
        with host_waits() as waits:
            counter = WaitsByStep(waits)
            options |= {"device": "auto", "clip_norm": 0.3, "callbacks": [counter], "model": model}
            trainer(tmp_path / name, strategy="ddp", **options).fit(samples(70), steps=8)
        return max(len(at) for step, at in counter.steps.items() if step > 2)

    def work(rank):
        return {
            "plain": count("plain", loss_fn=loss_fn, micro_batch_size=2),
            "a weight on the GPU": count("weighted"),
            "saving a frozen base": count("saving", loss_fn=loss_fn, save_every=3),
        }

    first, second = on_ranks(2, tmp_path, work)
    assert first == {"plain": 1, "a weight on the GPU": 2, "saving a frozen base": 2}
    assert second == first


@packages("hivemind")
def test_a_peer_of_a_swarm_trains_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    folder = tmp_path / "run"

    def work():
        strategy = {"name": "swarm", "matchmaking": 1, "timeout": 60}
        for steps in (1, 2):
            peer = trainer(folder, strategy=strategy, device="cuda:1", optimizer="sgd")
            peer.fit(samples(21), steps=steps)
            assert {each.device for each in peer.model.parameters()} == {torch.device("cuda:1")}

    assert Child(work).wait() == 0
    before, after = (surefoot.load_weights(folder, step)["head.weight"] for step in (1, 2))
    assert after.isfinite().all() and not torch.equal(before, after)
