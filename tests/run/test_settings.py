"""A resume with other settings or data is refused by name; bad input harms nothing."""

import logging

import pytest
import torch
from support.training import Crash, contents, events, kept, outcome, seeded
from torch import nn
from torch.utils.data import TensorDataset, random_split

import surefoot
from surefoot import Run, SurefootError
from surefoot.arguments import seconds
from surefoot.run.save_policy import young_daly


def job(folder, *, lr=0.1, width=3, gamma=0.9, size=12, batch_size=4, steps=6, **options):
    crash_at, data = options.pop("crash_at", None), options.pop("data", None)
    model = seeded(lambda: nn.Linear(2, width))
    optimizer = options.pop("kind", torch.optim.Adam)(model.parameters(), lr=lr)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    options = {"seed": 0, "config": {"depth": 2}, "save_every": 2, **options}
    with Run(folder, state=state, **options) as run:
        for (x,) in run.batches(
            data or TensorDataset(torch.ones(size, 2)), batch_size, steps=steps
        ):
            if run.step == crash_at:
                raise Crash
            loss = model(x + torch.randn(2)).square().mean()
            loss.backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            run.log(loss=loss)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"seed": 1}, "seed was 0, and is now 1"),
        ({"lr": 0.2}, r"lr was 0.1, and is now 0.2"),
        ({"kind": torch.optim.SGD}, "optimizer.name was 'Adam', and is now 'SGD'"),
        ({"gamma": 0.5}, "scheduler.gamma was 0.9"),
        ({"width": 5}, r"weight had shape \[3, 2\], now \[5, 2\]"),
        ({"config": {"depth": 3}}, "config.depth was 2, and is now 3"),
        ({"size": 13}, "data.length was 12, and is now 13"),
        ({"batch_size": 6}, "data.batch_size was 4, and is now 6"),
    ],
)
def test_a_changed_setting_is_refused_by_name_and_nothing_is_touched(tmp_path, change, named):
    with pytest.raises(Crash):
        job(tmp_path, crash_at=5)
    before = contents(tmp_path)
    with pytest.raises(SurefootError, match=f"(?s){named}.*surefoot branch") as error:
        job(tmp_path, **change)
    assert error.value.exit_status == 2
    assert contents(tmp_path) == before


def test_an_unseeded_split_is_refused(tmp_path):
    whole = TensorDataset(torch.ones(40, 2))
    splits = [random_split(whole, [30, 10], torch.Generator().manual_seed(n))[0] for n in (1, 2)]
    job(tmp_path, data=splits[0])
    with pytest.raises(SurefootError, match=r"data\.subset"):
        job(tmp_path, data=splits[1], steps=9)


def test_a_run_that_never_finished_a_step_takes_new_settings(tmp_path):
    with pytest.raises(Crash):
        job(tmp_path / "a", crash_at=0, lr=5.0, width=7, size=20, seed=3)
    job(tmp_path / "a")
    job(tmp_path / "b")
    assert outcome(tmp_path / "a") == outcome(tmp_path / "b")


def test_the_initial_weights_and_the_default_seed_survive_an_early_kill(tmp_path):
    seen = []
    for start in (1, 2):
        torch.manual_seed(start)
        model = nn.Linear(2, 2)
        with pytest.raises(Crash), Run(tmp_path, state={"model": model}) as run:
            for _ in run.steps(3):
                seen.append((model.weight.tolist(), torch.rand(1).item()))
                raise Crash
    assert seen[0] == seen[1]


def test_fresh_starts_over_and_keeps_the_old_run(tmp_path):
    job(tmp_path)
    old = surefoot.status(tmp_path)["fingerprint"]
    job(tmp_path, lr=0.5, fresh=True)
    assert surefoot.status(tmp_path)["fingerprint"] != old
    assert surefoot.status(tmp_path / "previous" / "run-1")["fingerprint"] == old


def test_an_extended_run_equals_a_straight_one(tmp_path):
    job(tmp_path / "a", steps=12)
    job(tmp_path / "b", steps=6)
    with pytest.raises(Crash):
        job(tmp_path / "b", steps=12, crash_at=6)
    assert not surefoot.status(tmp_path / "b")["finished"]
    job(tmp_path / "b", steps=12, save_every=5)
    assert outcome(tmp_path / "b") == outcome(tmp_path / "a")


def test_extending_at_a_rate_of_zero_is_refused(tmp_path):
    job(tmp_path, gamma=0.0)
    with pytest.raises(SurefootError, match="learning rate to 0"):
        job(tmp_path, gamma=0.0, steps=9)


def test_a_lower_total_finishes_where_the_run_stands(tmp_path):
    with pytest.raises(Crash):
        job(tmp_path, crash_at=5)
    job(tmp_path, steps=3)
    assert (surefoot.status(tmp_path)["finished"], kept(tmp_path)[-1]) == (True, 4)


def test_a_damaged_run_json_is_rebuilt_from_the_checkpoint(tmp_path):
    job(tmp_path / "a", steps=9)
    job(tmp_path / "b")
    (tmp_path / "b" / "run.json").write_text('{"format": 1, "sett')
    with pytest.raises(SurefootError, match="seed was 0"):
        job(tmp_path / "b", seed=4)
    job(tmp_path / "b", steps=9, seed=None)
    assert outcome(tmp_path / "b") == outcome(tmp_path / "a")


def test_other_threads_drop_a_level_and_say_why(tmp_path, caplog, monkeypatch):
    job(tmp_path)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 7)
    with caplog.at_level(logging.WARNING, "surefoot"):
        job(tmp_path, steps=8)
    assert "threads was 1, and is now 7" in caplog.text
    assert events(tmp_path, "resume")[0]["level"] == 2


def test_the_same_objects_may_enter_the_same_run_again(tmp_path):
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    for steps in (3, 3, 5):
        with Run(tmp_path, state={"model": model, "optimizer": optimizer}, seed=0) as run:
            for step in run.steps(steps):
                optimizer.param_groups[0]["lr"] = 0.5**step
    assert run.step == 5


@pytest.mark.parametrize(
    ("state", "named"),
    [
        ({"count": 3}, "count.*Put plain values in a dict"),
        ({"things": {"file": object()}}, "things/file.*cannot be stored"),
        ({"model": nn.LazyLinear(3)}, "has no shape yet"),
        ({"_mine": {}}, "underscore"),
        ({}, "state is empty"),
    ],
)
def test_state_that_cannot_be_stored_is_refused_before_the_folder_exists(tmp_path, state, named):
    with pytest.raises(SurefootError, match=named), Run(tmp_path / "run", state=state):
        pass
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "option",
    [
        {"save_every": 0},
        {"save_every": "often"},
        {"keep": 0},
        {"seed": "one"},
        {"best": "loss"},
        {"max_time": "soon"},
        {"frozen": "refrence"},
        {"config": {"f": print}},
    ],
)
def test_a_bad_option_is_named(tmp_path, option):
    with pytest.raises(SurefootError, match=next(iter(option))):
        Run(tmp_path, state={"counts": {}}, **option)


def test_a_folder_that_holds_something_else_is_left_alone(tmp_path):
    (tmp_path / "thesis.tex").write_text("years of work")
    with pytest.raises(SurefootError, match=r"thesis\.tex"):
        job(tmp_path, fresh=True)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def test_empty_data_is_refused(tmp_path):
    with pytest.raises(SurefootError, match="empty"):
        job(tmp_path, size=0)


def test_times():
    texts = ["3h50min", "1.5h", "90 s", "02:00:30", 12]
    assert [seconds("time", text) for text in texts] == [13800, 5400, 90, 7230, 12]


def test_the_automatic_interval_is_youngs_and_shortens_with_failures():
    assert young_daly(2.0, 0.0, 0) == 120.0  # the square root of 2 x 2 s x 3600 s
    assert young_daly(2.0, 300.0, 3) == 20.0  # 100 s between failures
    assert young_daly(2.0, 0.0, 3) == 4.0  # it trains between saves, however often it fails
