"""A run folder that a release wrote opens, whole, and goes on, on the same samples.

Every expected value is what that release recorded: see write_folders.py.
"""

import contextlib
import json
import shutil
import tarfile
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from released.jobs import JOBS, MORE_STEPS, STEPS
from released.reading import log, stages, weight_digests
from support.command import surefoot as command

import surefoot

FIXTURES = Path(__file__).parents[1] / "fixtures"
# Results are close and not equal, because the kept folders were written on another processor.
TOLERANCE = 1e-4

# The options of `surefoot predict`, which its help does not list, with their released defaults.
PREDICT_OPTIONS = {
    "lm": "which=last tokens=100 temperature=0.7 seed=0",
    "molecule": "smiles_column=none skip_bad_rows=false batch_size=32 device=auto",
    "protein": "sequence_column=none structure_column=none skip_bad_rows=false device=auto",
    "speech": "source_column=none skip_bad_rows=false device=auto",
    "weak-to-strong": "stage=none text_column=none skip_bad_rows=false trust_remote_code=false "
    "device=auto",
}
# Settings that may change on a resume, each with another value than the kept runs have.
# `compile` is left out, because it takes half a minute.
MAY_CHANGE = (
    "micro_batch_size=1 eval_every=7 eval_batch_size=3 save_every=1min keep=2 keep_best=2 "
    "keep_every=50 max_time=1h watchdog=1h strategy=single elastic_bits=true device=auto "
    "deterministic=true activation_checkpointing=true workers=1 trackers=csv "
    "progress=true"
)


def kept(*states, jobs=JOBS):
    """Runs a test on each kept folder in one of these states."""
    cases = [
        pytest.param(path.parent, state, id=f"{path.parts[-3]}-{path.parts[-2]}-{state}")
        for state in states
        for path in sorted(FIXTURES.glob(f"release-*/*/{state}.tar.xz"))
        if path.parent.name in jobs
    ]
    return pytest.mark.parametrize(("case", "state"), cases)


def unpack(case, state, place):
    with tarfile.open(case / f"{state}.tar.xz") as archive:
        archive.extractall(place, filter="data")
    return place / "run"


@pytest.fixture
def folder(case, state, tmp_path):
    shutil.copytree(case.with_name("inputs"), tmp_path / "inputs")
    return unpack(case, state, tmp_path)


@pytest.fixture
def unbroken(case, tmp_path):
    return unpack(case, "finished", tmp_path / "unbroken")


@pytest.fixture
def expected(case):
    return json.loads((case / "expected.json").read_text())


@pytest.fixture
def job(case):
    job = JOBS[case.name]
    for package in job.needs:
        if find_spec(package) is None:
            pytest.skip(f"this job needs {package}, which is not installed")
    return job


def assert_holds(actual, recorded, tolerance=0, where="top"):
    """All that was recorded is there. A later release may add keys."""
    if isinstance(recorded, dict):
        for key, value in recorded.items():
            if key in ("keep_na", "offsets") and where.endswith("/config"):
                continue  # these settings are gone, and the migration drops them
            assert key in actual, f"{where} has lost {key}"
            assert_holds(actual[key], value, tolerance, f"{where}/{key}")
    elif isinstance(recorded, list):
        assert len(actual) == len(recorded), where
        for index, pair in enumerate(zip(actual, recorded, strict=True)):
            assert_holds(*pair, tolerance, f"{where}/{index}")
    elif isinstance(recorded, float):
        assert actual == pytest.approx(recorded, rel=tolerance, abs=tolerance), where
    else:
        assert actual == recorded, where


def saved_log(run):
    """The lines that the last checkpoint covers, which a resume must leave as they are."""
    step = surefoot.status(run)["step"]
    return [line for line in log(run) if line["step"] <= step]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_sound(folder):
    status = surefoot.status(folder)
    for run in status.get("stages", [status]):
        assert (run["damaged"], run["aside"]) == ([], [])
    assert "No damage" in command("verify", folder).ok().out


def test_every_job_has_its_folders_from_the_newest_release():
    found = {path.parts[-2:] for path in max(FIXTURES.glob("release-*")).glob("*/*.tar.xz")}
    wanted = {(name, f"{state}.tar.xz") for name in JOBS for state in ("finished", "killed")}
    wanted |= {(name, "unstarted.tar.xz") for name, job in JOBS.items() if job.prepare}
    assert found == wanted


@kept("finished", "killed", "unstarted")
def test_it_opens_whole_and_looking_changes_nothing(state, folder, expected):
    before = contents(folder)
    assert_holds(surefoot.status(folder), expected[state])
    assert_sound(folder)
    assert weight_digests(folder) == expected["weights"][state]
    assert contents(folder) == before


@kept("finished")
def test_a_finished_run_stays_finished(folder, unbroken, expected, job):
    assert job.run(folder.parent) == [[]] * job.processes
    assert_holds(surefoot.status(folder), expected["finished"])
    assert_sound(folder)
    for stage in stages(folder):
        assert log(folder / stage) == log(unbroken / stage)
    assert weight_digests(folder) == expected["weights"]["finished"]


@kept("finished")
def test_a_finished_run_goes_on_when_it_is_given_more_steps(folder, expected, job):
    assert job.run(folder.parent, MORE_STEPS) == expected["longer_samples"]
    assert_sound(folder)
    for stage, recorded in expected["longer_logs"].items():
        assert_holds(surefoot.status(folder / stage), {"state": "finished", "step": MORE_STEPS})
        ending = [line for line in log(folder / stage) if line["step"] >= STEPS]
        assert_holds(ending, recorded, TOLERANCE)


@kept("finished", jobs=PREDICT_OPTIONS)
def test_a_recipe_gives_the_same_answers(folder, expected, job):
    assert expected["answers"]
    assert_holds(job.answers(folder.parent), expected["answers"], TOLERANCE)


@kept("finished", jobs=PREDICT_OPTIONS)
def test_a_recipe_predicts_with_its_released_options(case, folder, job):
    data, defaults = job.predict[:2], PREDICT_OPTIONS[case.name].split()
    assert job.answers(folder.parent, *data, *defaults) == job.answers(folder.parent, *data)


@kept("finished", jobs=PREDICT_OPTIONS)
def test_a_recipe_remembers_its_settings_and_lets_the_same_ones_change(case, folder, expected, job):
    with contextlib.chdir(folder.parent):
        command("train", case.name, "--out", "run", *MAY_CHANGE.split()).ok()
    assert weight_digests(folder) == expected["weights"]["finished"]


@kept("finished", jobs=["swarm"])
def test_a_swarm_keeps_its_name_and_listens_on_loopback(folder, job):
    job.run(folder.parent, MORE_STEPS)
    events = map(json.loads, (folder / "events.jsonl").read_text().splitlines())
    first, *_, last = (event for event in events if event["event"] == "swarm")
    assert (last["peer"], last["prefix"]) == (first["peer"], "surefoot")
    assert [address.split("/")[2] for address in last["addresses"]] == ["127.0.0.1"]


@kept("killed", "unstarted")
def test_it_goes_on_to_where_the_unbroken_run_ended(state, folder, unbroken, expected, job):
    samples = expected["samples"]
    if state == "killed":
        done = expected["samples_before_checkpoint"]
        samples = [whole[count:] for whole, count in zip(samples, done, strict=True)]
    saved = {stage: saved_log(folder / stage) for stage in stages(folder)}
    assert job.run(folder.parent) == samples
    for stage, lines in saved.items():
        assert log(folder / stage)[: len(lines)] == lines

    ending = {key: expected["finished"][key] for key in ("state", "step", "best")}
    assert_holds(surefoot.status(folder), ending, TOLERANCE)
    assert_sound(folder)
    for stage in stages(unbroken):
        assert_holds(log(folder / stage), log(unbroken / stage), TOLERANCE)
        weights = [surefoot.load_weights(each / stage) for each in (folder, unbroken)]
        torch.testing.assert_close(*weights, rtol=0, atol=TOLERANCE)
