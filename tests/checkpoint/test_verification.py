"""A restore is compared with what was saved, and what could not be restored is told early."""

import time
import warnings

import pytest
import torch
from support.training import Crash, outcome, seeded
from torch import nn
from torch.nn.utils import prune

import surefoot
from surefoot.folder.reader import Reader

pytestmark = [pytest.mark.lapse, pytest.mark.filterwarnings("error::RuntimeWarning")]


def loop(folder, state, step=lambda number: None, *, steps=1, crash_at=None):
    with surefoot.Run(folder, state, seed=0, save_every=2, progress=False) as run:
        for number in run.steps(steps):
            if number == crash_at:
                raise Crash
            step(number)


class Keeper:
    """It saves `values`, and loads them as `load` says."""

    def __init__(self, values, load):
        self.values, self._load = values, load

    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, state):
        self.values = self._load(self.values, state["values"])


@pytest.mark.parametrize(
    ("load", "said"),
    [
        (lambda built, saved: {**saved, "count": 0}, "values/count is 0, and was 7"),
        (lambda built, saved: {**saved, "count": 7.0}, "values/count is 7.0, and was 7"),
        (lambda built, saved: {**built, **saved}, "values/stale was not saved"),
        (lambda built, saved: {"count": 7, "seen": saved["seen"]}, "values/mean is missing"),
        (lambda built, saved: {**saved, "mean": saved["mean"].flip(0)}, "mean has other values"),
        (lambda built, saved: {**saved, "mean": saved["mean"].half()}, "of type torch.float16"),
        (lambda built, saved: {**saved, "mean": saved["mean"][None]}, r"has shape \[1, 2\]"),
        (lambda built, saved: saved["seen"].pop() and saved, "seen/1 is missing"),
    ],
)
def test_a_faulty_load_state_dict_is_named(tmp_path, load, said):
    values = {"count": 7, "mean": torch.tensor([1.0, 2.0]), "seen": [1, 2]}
    loop(tmp_path, {"keeper": Keeper(values, load)})
    with pytest.raises(surefoot.SurefootError, match=f"keeper/.*{said}"):
        loop(tmp_path, {"keeper": Keeper({"stale": 1}, load)})


def test_a_hook_that_changes_a_weight_behind_autograds_back_is_named(tmp_path):
    loop(tmp_path, {"model": nn.Linear(2, 2)})
    model = nn.Linear(2, 2)
    model.register_load_state_dict_post_hook(lambda each, _: (each.bias.data.mul_(2), None)[1])
    with pytest.raises(surefoot.SurefootError, match=r"saved: model/bias has other values\. So"):
        loop(tmp_path, {"model": model})


def test_a_clock_in_a_state_and_a_model_in_another_type_raise_no_alarm(tmp_path):
    class Timer:
        began = time.perf_counter()

        def state_dict(self):
            return {"elapsed": time.perf_counter() - self.began}

        def load_state_dict(self, state):
            self.began = time.perf_counter() - state["elapsed"]

    for steps, dtype in enumerate((torch.float32, torch.bfloat16, torch.float64), 1):
        model = nn.BatchNorm1d(2, dtype=dtype)
        optimizer = torch.optim.Adam(model.parameters(), foreach=steps == 2)

        def step(_):
            model(torch.randn(4, 2, dtype=dtype)).square().sum().backward()  # noqa: B023
            optimizer.step()  # noqa: B023

        loop(
            tmp_path, {"model": model, "optimizer": optimizer, "timer": Timer()}, step, steps=steps
        )
        assert optimizer.state[model.weight]["exp_avg"].dtype == model.running_mean.dtype == dtype


def test_verifying_reads_nothing_again(tmp_path, monkeypatch):
    loop(tmp_path, {"model": nn.Linear(2, 2), "counts": {"x": torch.ones(2).numpy()}})
    read, names = Reader.read, []
    monkeypatch.setattr(Reader, "read", lambda *all: (names.append(all[1]), read(*all)))
    loop(tmp_path, {"model": nn.Linear(2, 2), "counts": {}})
    assert sorted(names) == ["counts/x", "model/bias", "model/weight"]


class Growing(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.seen = torch.zeros(0)

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        self.seen = state


def grow(model, optimizer, number):
    model[0].seen = torch.cat([model[0].seen, torch.rand(1)])


def prune_twice(model, optimizer, number):
    if number in (1, 5):
        prune.l1_unstructured(model[0], "weight", 1)


def prune_for_good(model, optimizer, number):
    if number == 1:
        prune.remove(model[1], "bias")


def add_layer(model, optimizer, number):
    if number == 1:
        model.append(nn.Linear(2, 2))
        optimizer.add_param_group({"params": model[-1].parameters()})


def train(folder, change, crash_at=None, before=lambda model: None):
    model = seeded(lambda: nn.Sequential(Growing(), nn.Linear(2, 2)))
    prune.l1_unstructured(model[1], "bias", 1)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    before(model)

    def step(number):
        change(model, optimizer, number)
        (model(torch.randn(4, 2)) - 1).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    loop(folder, {"model": model, "optimizer": optimizer}, step, steps=7, crash_at=crash_at)
    return model


@pytest.mark.parametrize("change", [grow, prune_twice, prune_for_good])
def test_pruning_and_extra_state_that_grows_resume_to_the_same_bits(tmp_path, caplog, change):
    train(tmp_path / "straight", change)
    with pytest.raises(Crash):
        train(tmp_path / "crashed", change, 5)
    train(tmp_path / "crashed", change)
    assert outcome(tmp_path / "crashed") == outcome(tmp_path / "straight")
    assert "cannot resume" not in caplog.text


def test_a_layer_added_in_the_loop_is_told_once_and_the_way_round_works(tmp_path, caplog):
    with pytest.raises(Crash):
        train(tmp_path / "crashed", add_layer, 5)
    assert caplog.text.count("cannot resume") == 1
    assert "model: 2.weight is new" in caplog.text and "before the run is opened" in caplog.text
    with pytest.raises(surefoot.SurefootError, match=r"2\.weight is gone"):
        train(tmp_path / "crashed", add_layer)

    caplog.clear()
    model = train(tmp_path / "crashed", add_layer, before=lambda m: m.append(nn.Linear(2, 2)))
    assert "cannot resume" not in caplog.text
    wanted = train(tmp_path / "straight", add_layer).state_dict()
    torch.testing.assert_close(model.state_dict(), wanted, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda s: setattr(s["model"], "bias", nn.Parameter(torch.ones(3))), "bias had shape [2]"),
        (lambda s: s["others"].update(best=nn.Linear(1, 1)), "others/best is a Module that"),
        (lambda s: s["others"].update(critic=[1]), "others/critic is no longer a Module"),
        (lambda s: s["optimizer"].param_groups[0]["params"].pop(), "bias joined parameter group"),
    ],
)
def test_other_changes_that_a_resume_cannot_make_are_told(tmp_path, caplog, change, said):
    model, others = nn.Linear(2, 2), {"best": None, "critic": nn.Linear(1, 1)}
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters()), "others": others}
    loop(tmp_path, state, lambda _: change(state))
    assert "cannot resume" in caplog.text and said in caplog.text


def test_a_module_that_comes_back_as_a_dict_is_named(tmp_path):
    others = {"best": None}
    loop(tmp_path, {"others": others}, lambda _: others.update(best=nn.Linear(1, 1)))
    with pytest.raises(surefoot.SurefootError, match="others/best was a Linear"):
        loop(tmp_path, {"others": {"best": None}})


class Opaque(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *_):
        raise NotImplementedError


def holding_itself():
    ring = []
    ring.append({"next": ring})
    return ring


def nested_tensor():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they are a prototype
        return torch.nested.nested_tensor([torch.ones(1), torch.ones(2)])


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (object, "'s/x' is a object"),
        (holding_itself, "'s/x/0/next' holds itself"),
        (lambda: Keeper(holding_itself(), None), "'s/x/values/0/next' holds itself"),
        (lambda: {torch.ones(1): 1}, "'s/x' uses a tensor as a key"),
        (lambda: torch.Tensor._make_wrapper_subclass(Opaque, (2,)), "'s/x' is a Opaque"),
        (nested_tensor, "'s/x'.* cannot be stored"),
    ],
)
def test_what_cannot_be_stored_is_refused_by_name_before_the_folder_is_made(tmp_path, make, said):
    with pytest.raises(surefoot.SurefootError, match=said):
        loop(tmp_path / "run", {"s": {"x": make()}})
    assert not (tmp_path / "run").exists()
