"""A resume writes in place where the loop did, and nowhere else."""

import copy
import random
from collections import Counter, OrderedDict, deque
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from support.training import Crash, seeded
from torch import nn

import surefoot
from surefoot.folder import document, manifest
from surefoot.folder.folder import RunFolder

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

KEYS = [0, 1, "1", "a", "a/b", "", None, 2.5, (1, "x"), b"k", frozenset({1}), Path("p"), "rank1::x"]
ARRAYS = (torch.Tensor, np.ndarray)


def resumed(folder, build, step, *, steps=4, crash_at=3):
    """What `build` gave the start that went on after a crash."""
    for crash in (crash_at, None):
        built = build()
        options = dict(seed=0, save_every=crash_at, progress=False, background_save=False)
        try:
            with surefoot.Run(folder, built[0], **options) as run:
                for number in run.steps(steps):
                    if number == crash:
                        raise Crash
                    step(number, *built)
        except Crash:
            pass
    return built


def unbroken(build, step, steps=4):
    """The same loop, without surefoot."""
    built = build()
    for number in range(steps):
        step(number, *built)
    return built


def shown(value):
    if isinstance(value, nn.Module):
        return shown(dict(value.state_dict()))
    if isinstance(value, ARRAYS):
        return type(value).__name__, str(value.dtype), value.shape, repr(value.tolist())
    if isinstance(value, dict):
        return type(value).__name__, [(repr(key), shown(item)) for key, item in value.items()]
    if isinstance(value, list | tuple | deque):
        return type(value).__name__, list(map(shown, value))
    return repr(sorted(value) if isinstance(value, set) else value)


class Program:
    """A random state, and random changes to it, which depend only on the seed and the values."""

    def __init__(self, seed):
        self.seed = seed

    def build(self):
        chance, data = random.Random(self.seed), (torch.arange(8.0), np.arange(8.0))
        model = nn.Module()
        model.register_buffer("count", torch.tensor(0))
        model.register_buffer("first", data[0][:2])
        model.register_buffer("mean", torch.zeros(3))
        state = {"model": model, "a": {}, "b": []}
        for _ in range(12):
            self.put(chance, state, self.value(chance, state, data))
        return state, data

    def step(self, number, state, data):
        chance, model = random.Random(f"{self.seed}/{number}"), state["model"]
        for _ in range(5):
            holder, key = chance.choice(self.places(state) or [([0], 0)])
            old, action = holder[key], chance.randrange(8)
            if action < 2:
                self.put(chance, state, self.value(chance, state, data))
            elif action == 2:
                del holder[key]
            elif action == 3:
                other, place = chance.choice(self.places(state) or [(holder, key)])
                if not isinstance(old, dict | list | deque | tuple):
                    holder[key] = other[place] if isinstance(other[place], ARRAYS) else None
                    other[place] = old
            elif action < 6 and isinstance(old, ARRAYS):
                holder[key] = old * 0.5 if action == 4 else old + 1
            elif action < 6:
                holder[key] = copy.copy(old)
            elif chance.random() < 0.3:
                name = chance.choice(["count", "first", "mean"])
                setattr(model, name, getattr(model, name) + 0.25)
        # A change in place shows in everything that shares the memory, so lost sharing shows too.
        for index, (holder, key) in enumerate(self.places(state)):
            if isinstance(holder[key], ARRAYS):
                holder[key][...] += index
            elif isinstance(holder[key], set):
                holder[key].add(index)

    def value(self, chance, state, data):
        there = [holder[key] for holder, key in self.places(state)] + [state["model"].mean]
        arrays = [each for each in there if isinstance(each, ARRAYS) and each.ndim]
        return chance.choice(
            [
                lambda: chance.choice([None, 3, -0.0, float("inf"), "text", np.float32(2), b"\0"]),
                lambda: torch.ones(3, 2, dtype=chance.choice([torch.int16, torch.float64])).T,
                lambda: np.ones((2, 3), chance.choice(["i4", "f4", ">f8"]), chance.choice("CF")),
                lambda: chance.choice([dict, list, deque, OrderedDict, Counter, set])(),
                lambda: (torch.zeros(2), [1]),
                lambda: chance.choice([each for each in there if not self.holds(each)]),
                lambda: chance.choice(arrays)[chance.randrange(2) :: chance.randrange(1, 3)],
            ]
        )()

    def holds(self, value):
        """Giving one of these a second place could make it hold itself."""
        return isinstance(value, dict | list | deque | tuple)

    def holders(self, value):
        if isinstance(value, dict | list | deque):
            yield value
        if self.holds(value):
            for item in value.values() if isinstance(value, dict) else value:
                yield from self.holders(item)

    def places(self, state):
        holders = self.holders((state["a"], state["b"]))
        return [(h, key) for h in holders for key in (h if isinstance(h, dict) else range(len(h)))]

    def put(self, chance, state, value):
        holder = chance.choice(list(self.holders((state["a"], state["b"]))))
        if isinstance(holder, dict):
            holder[chance.choice(KEYS)] = value
        else:
            holder.append(value)


def test_random_state_with_aliases_changing_types_and_odd_keys_resumes_as_if_unbroken(tmp_path):
    for seed in range(120):
        program = Program(seed)
        wanted = unbroken(program.build, program.step, 5)
        found = resumed(tmp_path / str(seed), program.build, program.step, steps=5)
        assert shown(found) == shown(wanted), f"seed {seed}"


def test_a_run_that_only_works_in_place_stores_no_notes(tmp_path):
    def step(_, state):
        state["model"](torch.randn(4, 2))
        state["sums"]["x"] += 1
        state["sums"]["history"].append(torch.ones(1))

    def build():
        return ({"model": nn.BatchNorm1d(2), "sums": {"x": torch.zeros(1), "history": []}},)

    resumed(tmp_path, build, step)
    assert "_identities" not in RunFolder(tmp_path).resolve("last").state["entries"]


def rebinding_data():
    def build():
        data, start = torch.arange(6.0), np.zeros(2)
        return {"s": {"centres": data[:2], "hidden": start, "kept": data[4:]}}, data, start

    def step(_, state, data, start):
        values = state["s"]
        values["centres"] = values["centres"] + data[:2]
        values["hidden"] = values["hidden"] + start + 1
        values["kept"] += 1

    return build, step


def one_list_in_every_place():
    def step(number, state):
        state["s"]["ab"[number % 2]] = [number]
        state["s"]["c"].append(number)

    return lambda: ({"s": dict.fromkeys("abcd", [])},), step  # noqa: RUF024


def parameter_with_new_memory():
    def build():
        anchor, model = torch.ones(1, 2), nn.Linear(2, 1, bias=False)
        model.weight = nn.Parameter(anchor)
        return {"model": model}, anchor

    def step(_, state, anchor):
        state["model"].weight.data = state["model"].weight.data * 0.5 + anchor

    return build, step


def model_that_changes_type():
    def step(number, state):
        if number == 1:
            state["model"].double()
        state["model"].weight.data += 1e-12

    return lambda: ({"model": seeded(lambda: nn.BatchNorm1d(2))},), step


def teacher_that_starts_as_the_model():
    def build():
        model = seeded(lambda: nn.Linear(1, 1))
        return ({"others": {"teacher": model, "critic": nn.Linear(1, 1)}, "model": model},)

    def step(number, state):
        if number == 2:
            state["others"].update(teacher=copy.deepcopy(state["model"]), critic=None)
        state["model"].bias.data += 1

    return build, step


def average_that_starts_as_the_weights():
    def build():
        model = seeded(lambda: nn.Linear(1, 1))
        return ({"average": model.state_dict(), "model": model},)

    def step(number, state):
        state["model"].bias.data += 1
        if number == 2:  # equal values at the save, and yet no longer the same memory
            state["average"].update(copy.deepcopy(state["model"].state_dict()))

    return build, step


def leaf_that_is_made_again():
    def step(_, state):
        (gradient,) = torch.autograd.grad(state["s"]["x"].square().sum(), state["s"]["x"])
        state["s"]["x"] = (state["s"]["x"] - 0.1 * gradient).detach().requires_grad_()

    return lambda: ({"s": {"x": torch.ones(2, requires_grad=True)}},), step


def constants_that_cannot_be_written():
    def build():
        model = nn.Module()
        model.register_buffer("mask", torch.arange(2.0).expand(3, 2))
        return ({"model": model, "table": np.broadcast_to(np.arange(2), (3, 2))},)

    return build, lambda *_: None


@pytest.mark.parametrize(
    "case",
    [
        rebinding_data,
        one_list_in_every_place,
        parameter_with_new_memory,
        model_that_changes_type,
        teacher_that_starts_as_the_model,
        average_that_starts_as_the_weights,
        leaf_that_is_made_again,
        constants_that_cannot_be_written,
    ],
)
def test_the_state_and_the_users_data_end_as_if_unbroken(tmp_path, case):
    assert shown(resumed(tmp_path, *case())) == shown(unbroken(*case()))


class Holder:
    def __init__(self):
        self.a = self.b = self.c = torch.zeros(1)
        self.log = []
        self.pair = (self.log, self.a)

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def test_aliases_within_a_state_dict_are_as_the_loop_left_them(tmp_path):
    def step(number, state):
        holder = state["s"]["holder"]
        holder.a += 1
        holder.log.append(number)
        if number == 2:  # equal at the save, and yet no longer the same
            holder.c = holder.c.clone()

    (state,) = resumed(tmp_path, lambda: ({"s": {"holder": Holder()}},), step)
    holder = state["s"]["holder"]
    assert [each.item() for each in (holder.b, holder.pair[1], holder.c)] == [4, 4, 3]
    assert holder.pair[0] == [0, 1, 2, 3]


def test_a_checkpoint_from_before_the_notes_leaves_the_users_data_alone(tmp_path, caplog):
    def build():
        data, array, model, total = torch.arange(6.0), np.arange(4.0), nn.Module(), torch.zeros(1)
        model.register_buffer("first", data[4:])
        values = {"part": data[:2], "whole": data.detach(), "array": array[:2], "total": total}
        return {"s": values, "model": model}, data, array, total

    def step(_, state, data, array, total):
        state["s"].update({key: state["s"][key] + 1 for key in ("part", "whole", "array")})
        state["model"].first = state["model"].first + 1
        total += 1

    built = build()
    with pytest.raises(Crash), surefoot.Run(tmp_path, built[0], save_every=3) as run:
        for number in run.steps(9):
            if number == 3:
                raise Crash
            step(number, *built)
    file = tmp_path / "checkpoints/step-00000003/manifest.json"
    old = RunFolder(tmp_path).resolve("last").with_record(token="")
    del old.state["entries"]["_identities"]
    with mock.patch.object(document, "FORMAT", 1):
        file.write_bytes(manifest.encode(old))

    built = build()
    with surefoot.Run(tmp_path, built[0]) as run:
        for number in run.steps(4):
            step(number, *built)
    assert shown(built) == shown(unbroken(build, step))
    assert "s/part is built as a view" in caplog.text and "s/total" not in caplog.text


def test_a_tensor_that_the_loop_made_keeps_its_strides(tmp_path):
    def step(number, state):
        if number == 0:
            state["s"]["x"] = torch.ones(2, 3, 2, 2).to(memory_format=torch.channels_last)

    (state,) = resumed(tmp_path, lambda: ({"s": {}},), step)
    assert state["s"]["x"].stride() == (12, 1, 6, 3)


def test_a_checkpoint_without_notes_still_spoils_no_other_entry():
    from surefoot.state.state import State
    from surefoot.state.tensors import held
    from surefoot.state.tree import decode, encode

    tensors, saved = {}, {"ring": [np.array([1.5]), np.array([2.5])], "lists": [[1], [2]]}
    saved["floats"] = [np.array([0.5])]
    live = {"ring": [np.zeros(1)] * 2, "lists": [[]] * 2, "floats": [np.array([1])]}
    State(live).restore(decode(encode(saved, "", tensors), lambda name: held(tensors[name])))
    assert shown(live) == shown(saved)
