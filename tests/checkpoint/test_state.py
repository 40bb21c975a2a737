"""What goes into a checkpoint comes back the same, in place."""

import copy
import json
import random
from collections import Counter, OrderedDict, defaultdict, deque
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.training import Crash, outcome, seeded
from torch import nn

import surefoot
from surefoot.folder.branch import branch
from surefoot.folder.folder import RunFolder
from surefoot.state.state import Entry, State
from surefoot.state.tensors import DTYPES, Shard
from surefoot.state.tree import decode, encode


def save(folder, state, **options):
    with surefoot.Run(folder, state=state, seed=0, **options) as run:
        for _ in run.steps(1):
            pass


def same(a, b):
    if isinstance(a, torch.Tensor):
        flat = [each.to_dense().resolve_conj().reshape(-1).contiguous() for each in (a, b)]
        bits = [each.clone().view(torch.uint8) for each in flat]
        return (a.dtype, a.shape, a.layout) == (b.dtype, b.shape, b.layout) and torch.equal(*bits)
    return type(a) is type(b) and repr(a) == repr(b)


VALUES = [
    {1: "int", "1": "text", (2, 3): None, 0.5: True},
    (1, (2.0, [3])),
    [float("inf"), -0.0, float("nan"), 2**80, 1e-320, 1 + 2j, b"\0\xff", "naïve \ud800"],
    Counter("abca"),
    OrderedDict(b=1, a=2),
    defaultdict(list, a=[1]),
    deque([1, 2], maxlen=3),
    [{1}, frozenset({2}), range(1, 9, 2), Path("a/b"), torch.Size([2]), torch.bfloat16],
    [np.float32(0.1), np.float64(0.1), np.int64(3), np.bool_(True), np.str_("a")],
    np.arange(6, dtype=">u2").reshape(2, 3).T,
    np.zeros((0, 2)),
    torch.tensor(3.5),
    torch.zeros(0, 4),
    torch.arange(12.0).reshape(3, 4).T[1:],
    torch.ones(1).expand(3),
    torch.tensor([1 + 2j]).conj(),
    torch.eye(3).to_sparse(),
    *(torch.tensor([0.0, 1.0, 2.0]).to(dtype) for dtype in DTYPES.values()),
]


def test_values_round_trip(tmp_path):
    save(tmp_path, {"values": dict(enumerate(VALUES))})
    loaded = {"stale": 1}
    save(tmp_path, {"values": loaded})
    assert list(loaded) == list(range(len(VALUES)))
    assert [index for index, value in enumerate(VALUES) if not same(value, loaded[index])] == []


KEYS = st.none() | st.booleans() | st.integers() | st.text() | st.floats(allow_nan=False)


@given(
    st.recursive(
        KEYS | st.floats() | st.binary(),
        lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner),
        max_leaves=12,
    )
)
def test_any_nesting_round_trips_through_strict_json(value):
    text = json.dumps(encode(value, "value", {}), allow_nan=False)
    assert repr(decode(json.loads(text), None)) == repr(value)


def test_generators_tensors_and_counters_are_restored_in_place(tmp_path):
    def build(seed):
        return {
            "torch": torch.Generator().manual_seed(seed),
            "numpy": np.random.default_rng(seed),
            "legacy": np.random.RandomState(seed),
            "python": random.Random(seed),
            "tensor": torch.full((2,), float(seed)),
            "counter": Counter(a=seed),
            "nested": {"array": np.full(2, seed), "layers": [nn.Linear(1, 1)]},
        }

    def draw(state):
        numbers = [state[name].random() for name in ("numpy", "legacy", "python")]
        numbers.append(torch.rand(1, generator=state["torch"]).item())
        return numbers, state["tensor"].tolist(), state["counter"]

    first, second = build(1), build(2)
    array, layer = second["nested"]["array"], second["nested"]["layers"][0]
    save(tmp_path, first)
    save(tmp_path, second)
    assert draw(second) == draw(first)
    assert array.tolist() == [1, 1]
    assert torch.equal(layer.weight, first["nested"]["layers"][0].weight)


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(5, 3), nn.Linear(3, 5, bias=False)
        self.head.weight = self.embed.weight
        self.module = nn.Linear(3, 3)
        self.child = nn.Linear(3, 3)


def test_keys_are_the_bare_models_and_tied_weights_are_stored_once(tmp_path):
    model = Awkward()
    expected = copy.deepcopy(model.state_dict())
    model.child = torch.compile(model.child, backend="eager")
    save(tmp_path, {"model": nn.DataParallel(model)})

    fresh = Awkward()
    fresh.load_state_dict(surefoot.load_weights(tmp_path), strict=True)
    torch.testing.assert_close(fresh.state_dict(), expected, rtol=0, atol=0)
    resumed = Awkward()
    save(tmp_path, {"model": resumed})
    torch.testing.assert_close(resumed.state_dict(), expected, rtol=0, atol=0)

    (file,) = tmp_path.glob("checkpoints/step-00000001/*.safetensors")
    stored = safetensors.torch.load_file(file)  # the reference reader opens it
    assert len(stored) == len(expected) - 1
    assert torch.equal(stored["model/module.weight"], expected["module.weight"])


class InPieces(Entry):
    def __init__(self, tensor, cuts):
        self.tensor = tensor
        flat = tensor.view(-1)
        parts = [(start, flat[start:stop]) for start, stop in pairwise(cuts)]
        self.shard = Shard(tuple(tensor.shape), tensor.dtype, parts)

    def capture(self):
        return {"weight": self.shard}

    def restore(self, saved):
        saved["weight"].read_into(self.shard)


def test_a_tensor_in_three_uneven_pieces_loads_whole_and_in_other_pieces(tmp_path):
    weight = torch.randn(5, 7)
    save(tmp_path / "cut", {"model": InPieces(weight, [0, 3, 24, 35])})
    record = RunFolder(tmp_path / "cut").resolve("last").tensors["model/weight"]
    assert [(piece.start, piece.stop) for piece in record.pieces] == [(0, 3), (3, 24), (24, 35)]

    whole, recut = nn.Linear(7, 5, bias=False), InPieces(torch.zeros(5, 7), [0, 20, 35])
    save(tmp_path / "cut", {"model": whole})
    save(tmp_path / "cut", {"model": recut})
    assert torch.equal(whole.weight, weight) and torch.equal(recut.tensor, weight)
    save(tmp_path / "whole", {"model": whole})
    assert len({surefoot.status(tmp_path / name)["fingerprint"] for name in ("cut", "whole")}) == 1


OPTIMIZERS = [
    name
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and name not in ("Optimizer", "SparseAdam")
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_torch_optimizer_resumes_to_the_same_bits(tmp_path, name, dtype):
    def job(folder, crash_at=None):
        model = seeded(lambda: nn.Linear(3, 2, bias=name != "Muon", dtype=dtype))
        optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.01)

        def closure():
            optimizer.zero_grad()
            loss = model(x).sin().mean()
            loss.backward()
            return loss

        state = {"model": model, "optimizer": optimizer}
        with surefoot.Run(folder, state=state, seed=0, save_every=2, progress=False) as run:
            for step in run.steps(5):
                if step == crash_at:
                    raise Crash
                x = torch.randn(4, 3, dtype=dtype)
                run.log(loss=optimizer.step(closure))

    job(tmp_path / "a")
    with pytest.raises(Crash):
        job(tmp_path / "b", 3)
    job(tmp_path / "b")
    assert outcome(tmp_path / "b") == outcome(tmp_path / "a")


def test_optimizer_state_keeps_its_parameters_name_and_layout(tmp_path):
    for _ in range(2):
        model = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        optimizer = torch.optim.Adam(model.parameters())
        with surefoot.Run(tmp_path, state={"model": model, "optimizer": optimizer}) as run:
            for _ in run.steps(1):
                model(torch.ones(1, 2, 2, 2)).sum().backward()
                optimizer.step()
    assert optimizer.state[model.weight]["exp_avg"].stride() == model.weight.stride()
    assert "optimizer/state/weight/exp_avg" in RunFolder(tmp_path).resolve("last").tensors


def test_a_parameter_group_taken_before_the_run_is_still_the_optimizers(tmp_path):
    for steps in (1, 2):
        optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=1.0)
        (group,) = optimizer.param_groups
        with surefoot.Run(tmp_path, state={"optimizer": optimizer}) as run:
            for _ in run.steps(steps):
                group["lr"] /= 2
    assert optimizer.param_groups[0]["lr"] == 0.25


@pytest.mark.parametrize("background_save", [True, False])
def test_a_checkpoint_holds_the_state_of_its_own_step(tmp_path, background_save):
    weight = torch.zeros(200_000)
    options = dict(save_every=1, keep=9, background_save=background_save)
    with surefoot.Run(tmp_path, state={"model": {"w": weight}}, **options) as run:
        for _ in run.steps(6):
            weight += 1
    for step in range(7):
        assert surefoot.load_weights(tmp_path, step)["w"].unique().tolist() == [step]


def test_load_weights_picks_an_entry_and_names_the_choices(tmp_path):
    average = nn.Linear(1, 1)
    save(tmp_path, {"net": nn.Linear(1, 1), "average": average})
    assert torch.equal(surefoot.load_weights(tmp_path, entry="average")["bias"], average.bias)
    with pytest.raises(surefoot.SurefootError, match=r"entry=.*net, average"):
        surefoot.load_weights(tmp_path)
    with pytest.raises(surefoot.SurefootError, match="does not exist"):
        surefoot.load_weights(tmp_path / "missing")


def test_a_key_that_the_checkpoint_lacks_is_not_dropped_in_silence(tmp_path, caplog):
    save(tmp_path, {"counts": {"old": 1, "inner": {}}})
    save(tmp_path, {"counts": {"old": 0, "inner": {}}})
    assert "removed" not in caplog.text
    branch(tmp_path, tmp_path / "branch")
    for folder in (tmp_path, tmp_path / "branch"):
        caplog.clear()
        counts = {"old": 0, "new": 0, "inner": {7: 0}}
        save(folder, {"counts": counts})
        assert counts == {"old": 1, "inner": {}}
        assert "no 'new' in counts," in caplog.text and "no 7 in counts/inner," in caplog.text


def test_keys_that_the_loop_deletes_or_adds_resume_exactly(tmp_path):
    def job(folder, marks, crash_at=None):
        with surefoot.Run(folder, state={"marks": marks}, seed=0, save_every=2) as run:
            for step in run.steps(5):
                marks.pop("warming", None)
                marks[step] = len(marks)
                if step == crash_at:
                    raise Crash
        return marks

    expected = job(tmp_path / "straight", {"warming": True})
    for name, reused in (("rebuilt", False), ("reused", True)):
        marks = {"warming": True}
        with pytest.raises(Crash):
            job(tmp_path / name, marks, 3)
        assert job(tmp_path / name, marks if reused else {"warming": True}) == expected


def test_a_rollback_drops_the_loops_own_keys_without_a_word(caplog):
    marks = {"warming": True}
    state = State({"marks": marks})
    del marks["warming"]
    saved = state.capture()
    marks["later"] = 1
    state.restore(saved)
    assert marks == {} and not caplog.records
