"""Unusual but legitimate loops and state, resumed to the same bits."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import surefoot

X = torch.randn(24, 4, generator=torch.Generator().manual_seed(0))
DATA = TensorDataset(X, (X.sum(1) > 0).long())


class Crash(Exception):
    pass


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))


class Bank(nn.Module):
    """Remembers a row of each batch, in a buffer that starts empty, as None, or not at all."""

    def __init__(self, start="empty", rows=0):
        super().__init__()
        self.linear = nn.Linear(4, 2)
        self.register_buffer("fixed", torch.ones(rows))
        if start != "absent":
            self.register_buffer("bank", torch.zeros(0, 4) if start == "empty" else None)

    def forward(self, x):
        old = getattr(self, "bank", None)
        self.register_buffer("bank", x[:1] if old is None else torch.cat([old, x[:1]]))
        return self.linear(x - self.bank.mean(0))


def train(folder, build=mlp, hook=None, *, crash=None, epochs=2, trained=nn.Module.parameters):
    """`hook(model, state)` may add state, and returns what to call with the run after each step."""
    torch.manual_seed(0)
    model = build()
    optimizer = torch.optim.AdamW(trained(model), lr=0.01)
    state = {"optimizer": optimizer}
    after = hook and hook(model, state)
    dtype = next(model.parameters()).dtype
    with surefoot.Run(folder, {**state, "model": model}, save_every=3, progress=False) as run:
        for x, y in run.batches(DATA, 4, epochs=epochs):
            if run.step == crash:
                raise Crash
            F.cross_entropy(model(x.to(dtype)), y).backward()
            optimizer.step()
            optimizer.zero_grad()
            if after:
                after(run)
    return surefoot.status(folder)["fingerprint"]


def assert_resumes(tmp_path, *arguments, **options):
    straight = train(tmp_path / "straight", *arguments, **options)
    for step in (4, 7):
        with pytest.raises(Crash):
            train(tmp_path / "crashed", *arguments, **options, crash=step)
    assert train(tmp_path / "crashed", *arguments, **options) == straight
    return straight


@pytest.mark.parametrize("start", ["empty", "none", "absent"])
def test_a_buffer_that_training_reshapes_resumes_and_branches(tmp_path, start):
    straight = assert_resumes(tmp_path, lambda: Bank(start))
    surefoot.branch(tmp_path / "straight", tmp_path / "branch", step=6)
    assert train(tmp_path / "branch", lambda: Bank(start)) == straight


def test_a_buffer_that_is_built_with_another_shape_is_still_refused(tmp_path):
    train(tmp_path, Bank)
    with pytest.raises(surefoot.SurefootError, match=r"fixed had shape \[0\], now \[2\]"):
        train(tmp_path, lambda: Bank(rows=2))


def test_a_saved_buffer_can_be_resized_in_place(tmp_path):
    def build():
        model = nn.Linear(4, 2)
        model.register_buffer("seen", torch.zeros(1))
        return model

    def hook(model, state):
        return lambda run: model.seen.resize_(100 * (run.step + 1)).fill_(run.step)

    assert_resumes(tmp_path, build, hook)


def test_an_average_that_starts_as_a_view_of_the_weights_does_not_overwrite_them(tmp_path):
    def hook(model, state):
        average = state["average"] = dict(model.state_dict())

        def update(run):
            for key, value in model.named_parameters():
                average[key] = 0.9 * average[key] + 0.1 * value.detach()

        return update

    assert_resumes(tmp_path, mlp, hook)
    straight, crashed = (
        surefoot.load_weights(tmp_path / name, entry="average") for name in ("straight", "crashed")
    )
    torch.testing.assert_close(crashed, straight, rtol=0, atol=0)


def test_values_that_start_as_one_tensor_come_back_apart(tmp_path):
    for steps in (1, 2):
        carried = dict.fromkeys("hc", torch.zeros(2))
        with surefoot.Run(tmp_path, {"carried": carried}, progress=False) as run:
            for _ in run.steps(steps):
                carried.update(h=carried["h"] + 1, c=carried["c"] - 1)
    assert (carried["h"].tolist(), carried["c"].tolist()) == ([2, 2], [-2, -2])


def test_a_module_that_the_loop_puts_in_evaluation_mode_stays_in_it(tmp_path):
    assert_resumes(tmp_path, mlp, lambda model, _: lambda run: run.step == 1 and model[1].eval())


def test_gradients_kept_for_an_update_by_hand_are_saved(tmp_path):
    def hook(model, state):
        slow = torch.optim.SGD(model[3].parameters(), lr=0.1)  # no state, so none to register

        def update(run):
            if run.step % 4 == 3:
                slow.step()
                slow.zero_grad()

        return update

    assert_resumes(tmp_path, mlp, hook, trained=lambda model: model[:3].parameters())


def test_a_state_dict_that_takes_no_arguments(tmp_path):
    class Own(nn.Linear):
        def state_dict(self):
            return super().state_dict()

    assert_resumes(tmp_path, lambda: Own(4, 2))


def test_moments_follow_weights_that_are_resumed_in_another_type(tmp_path):
    train(tmp_path / "single", epochs=2)
    train(tmp_path / "mixed", epochs=1)
    train(tmp_path / "mixed", lambda: mlp().double(), epochs=2)
    single, mixed = (surefoot.load_weights(tmp_path / name) for name in ("single", "mixed"))
    assert mixed["3.weight"].dtype == torch.float64
    torch.testing.assert_close(mixed["3.weight"].float(), single["3.weight"], atol=0.03, rtol=0)


def test_evaluating_inside_a_step_leaves_its_random_numbers_alone(tmp_path):
    def draw(_=None):
        return {"sum": torch.rand(()).item() + np.random.rand() + random.random()}

    drawn = []
    for evaluates in (False, True):
        with surefoot.Run(tmp_path / str(evaluates), {"model": mlp()}, seed=0) as run:
            for _ in run.steps(1):
                if evaluates:
                    run.evaluate(DATA, draw, batch_size=8)
                drawn.append(draw())
    assert drawn[0] == drawn[1]


class Wrapper(torch.optim.Optimizer):
    """Like Lookahead or Accelerate's wrapper: an `Optimizer` that never calls its `__init__`."""

    def __init__(self, inner):
        self.inner = inner

    param_groups = property(lambda self: self.inner.param_groups)
    state = property(lambda self: self.inner.state)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


class OwnLayout(Wrapper):
    def state_dict(self):
        return {"fast": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["fast"])


@pytest.mark.parametrize("kind", [Wrapper, OwnLayout])
def test_a_wrapped_optimizer_resumes(tmp_path, kind):
    assert_resumes(tmp_path, mlp, lambda _, state: state.update(optimizer=kind(state["optimizer"])))


def test_a_spent_sparse_gradient_stays_sparse(tmp_path):
    def job(folder, steps):
        torch.manual_seed(0)
        model = nn.Embedding(5, 2, sparse=True)
        optimizer = torch.optim.SparseAdam(model.parameters())
        with surefoot.Run(folder, {"model": model, "optimizer": optimizer}) as run:
            for _ in run.steps(steps):
                optimizer.zero_grad(set_to_none=False)
                model(torch.randint(5, (3,))).square().sum().backward()
                optimizer.step()
        return model.weight

    job(tmp_path / "extended", 2)
    assert torch.equal(job(tmp_path / "extended", 4), job(tmp_path / "straight", 4))


def test_status_shows_what_was_logged_after_the_loop(tmp_path):
    with surefoot.Run(tmp_path, {"model": mlp()}) as run:
        for _ in run.steps(2):
            run.log(loss=1.0)
        run.log(accuracy=0.5)
    assert surefoot.status(tmp_path)["metrics"] == {"loss": 1.0, "accuracy": 0.5}


def test_a_best_metric_that_is_never_logged_is_pointed_out(tmp_path):
    with (
        pytest.warns(UserWarning, match="'acuracy'.*'accuracy'"),
        surefoot.Run(tmp_path, {"model": mlp()}, best="max:acuracy") as run,
    ):
        for _ in run.steps(2):
            run.log(accuracy=0.5)
