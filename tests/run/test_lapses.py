"""Every lapse in the table spoils a resume, and none does so in silence."""

import os
import signal
import warnings
from pathlib import Path

import pytest
import torch
from support.lapses import LAPSES, Job
from support.processes import Child
from support.training import events

import surefoot

pytestmark = pytest.mark.lapse


def start(folder, title, *, send=None, **options):
    """One start in a process of its own. Gives its exit status, and all that it said."""
    said = folder.with_suffix(".txt")
    said.write_text("")

    def note(message, *_):
        with said.open("a") as file:
            print(message, file=file)

    def each(run):
        if send and run.step >= (9 if send == signal.SIGKILL else 5):
            os.kill(os.getpid(), send)

    def work():
        warnings.simplefilter("always")
        warnings.showwarning = note
        job = Job(again=folder.exists())
        LAPSES[title][0](job)
        try:
            job.train(folder, each, background_save=False, **options)
        except surefoot.SurefootError as error:
            note(error)
            raise SystemExit(error.exit_status) from None

    return Child(work).wait(), said.read_text()


@pytest.mark.parametrize("title", LAPSES)
def test_no_lapse_is_silent(tmp_path, title):
    _, first, at_once = LAPSES[title]
    straight, killed, stopped = tmp_path / "straight", tmp_path / "killed", tmp_path / "stopped"

    def assert_named(folder, said):
        (check,) = events(folder, "check")
        assert check["same"] is False
        assert any(name.startswith(first) for name in [check["first"], *check.get("others", [])])
        assert f"step {check['step']} differs" in said and check["first"] in said

    status, said = start(straight, title)
    assert status == 0
    assert at_once in said if at_once else not said

    assert start(killed, title, send=signal.SIGKILL)[0] == -9
    status, said = start(killed, title)
    assert status == 0
    if first:
        assert_named(killed, said)
    assert surefoot.status(killed)["fingerprint"] != surefoot.status(straight)["fingerprint"]

    status, said = start(stopped, title, send=signal.SIGTERM, strict=True)
    assert status == 143
    assert at_once in said if at_once else not said  # so a plain SIGTERM is told of it too
    if not first:
        assert at_once
        return
    saved = surefoot.status(stopped)["step"]
    status, said = start(stopped, title, strict=True)
    assert (status, surefoot.status(stopped)["step"]) == (1, saved)
    assert_named(stopped, said)


def test_the_manual_lists_each_lapse_as_it_is_tested():
    page = (Path(__file__).parents[2] / "docs" / "guarantees.md").read_text(encoding="utf-8")
    for title, (_, _, at_once) in LAPSES.items():
        assert f"| {title} | {'yes' if at_once else 'no'} |" in page


@pytest.mark.parametrize("registered", [True, False])
def test_rows_that_wait_in_a_registered_buffer_were_not_read_ahead(tmp_path, registered):
    model, rows = torch.nn.Linear(2, 1), []
    optimizer = torch.optim.SGD(model.parameters())
    state = {"model": model, "optimizer": optimizer} | ({"rows": rows} if registered else {})
    with (
        warnings.catch_warnings(record=True, action="always") as said,
        surefoot.Run(tmp_path, state, progress=False) as run,
    ):
        for batch in run.batches(torch.ones(16, 2), 4):
            rows.extend(batch)
            if len(rows) >= 8:
                model(torch.stack(rows)).sum().backward()
                optimizer.step()
    assert any("left unused" in str(each.message) for each in said) is not registered
