import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from support.folders import DAMAGES, FILE, contents, flip, save, start

from surefoot.errors import Damage, SurefootError
from surefoot.folder.folder import RunFolder
from surefoot.folder.stages import read_stages, write_stages
from surefoot.folder.status import status
from surefoot.folder.verify import verify
from surefoot.storage import disk


def finish(folder):
    last = folder.resolve("last")
    folder.amend(replace(last, run=last.run | {"finished": True}))
    folder.release()


def test_status_follows_a_run(tmp_path):
    def look(*keys):
        return [status(tmp_path)[key] for key in keys]

    folder = start(tmp_path)
    assert look("state", "step", "fingerprint", "checkpoints") == ["live", 0, None, []]
    save(folder, 9, run={"metrics": {"loss": 2.0, "valid/loss": 3.0}})
    folder.metrics.append(12, {"loss": 1.0})
    folder.release()
    assert look("state", "finished", "step", "logged_step") == ["stopped", False, 9, 12]
    assert look("metrics", "config") == [{"loss": 1.0, "valid/loss": 3.0}, {"width": 8}]
    save(folder, 20)
    finish(folder)
    before = contents(tmp_path)
    assert look("state", "finished", "step", "extra") == [
        "finished",
        True,
        20,
        {"vocabulary": ["é"]},
    ]
    assert [(c["step"], Path(c["path"]).name) for c in status(tmp_path)["checkpoints"]] == [
        (9, "step-00000009"),
        (20, "step-00000020"),
    ]
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", [FILE, "manifest.json"])
@pytest.mark.parametrize("kind", ["truncated", "missing"])
def test_status_names_a_damaged_newest_checkpoint_and_describes_the_one_before(
    tmp_path, name, kind
):
    folder = start(tmp_path, [1])
    sound = status(tmp_path)["fingerprint"]
    save(folder, 2)
    folder.release()
    DAMAGES[kind](Path(folder.step_path(2), name))
    found = status(tmp_path)
    assert (found["step"], found["fingerprint"]) == (1, sound)
    assert [d["file"] for d in found["damaged"]] == [f"checkpoints/step-00000002/{name}"]


@pytest.mark.parametrize("look", [status, verify, lambda path: RunFolder(path).resolve("last")])
def test_readers_cope_with_a_live_run_that_moves_on_at_any_moment(tmp_path, monkeypatch, look):
    folder = start(tmp_path)
    save(folder, 0, cuts=(3,))
    countdown = [0]

    def interrupted(real):
        def call(*args):
            countdown[0] -= 1
            if countdown[0] == 0:
                (old,) = folder.steps()
                save(folder, old + 1, cuts=(3,))
                folder.remove(old)
            return real(*args)

        return call

    for name in ("listdir", "stat", "open_to_read"):
        monkeypatch.setattr(disk, name, interrupted(getattr(disk, name)))
    moment = 0
    while countdown[0] <= 0:
        countdown[0] = moment = moment + 1
        found = look(tmp_path)
        if look is status:
            assert found["fingerprint"] and not found["damaged"], moment
            assert found["checkpoints"][-1]["step"] == found["step"]
        elif look is verify:
            assert not found.damage, moment
    assert moment > 2
    folder.release()


@pytest.mark.parametrize("look", [status, verify])
def test_what_is_not_a_run_is_bad_input(tmp_path, look):
    (tmp_path / "notes.txt").touch()
    for name, message in [("", "no run.json"), ("nothing", "not exist"), ("notes.txt", "a file")]:
        with pytest.raises(SurefootError, match=message) as caught:
            look(tmp_path / name)
        assert caught.value.exit_status == 2


def test_verify_names_every_damaged_file(tmp_path):
    folder = start(tmp_path, [1, 2, 3])
    folder.release()
    assert (len(verify(tmp_path).sound), verify(tmp_path).damage) == (3, [])
    names = [
        "run.json",
        f"checkpoints/step-00000001/{FILE}",
        "checkpoints/step-00000003/manifest.json",
    ]
    for name in names:
        flip(tmp_path / name)
    verdict = verify(tmp_path)
    assert [damage.file for damage in verdict.damage] == names
    assert verdict.sound == ["checkpoints/step-00000002"]
    for step in (1, 2, 3):
        folder.set_aside(step, "damaged")
    assert "no sound checkpoint" in str(verify(tmp_path).damage[-1])


def test_a_folder_of_stages_is_finished_only_when_all_are(tmp_path):
    write_stages(tmp_path, ["weak", "strong"], {"recipe": "two"})
    assert (status(tmp_path)["step"], status(tmp_path)["finished"]) == (0, False)
    finish(start(tmp_path / "weak", [5]))
    found = status(tmp_path)
    assert (found["step"], found["state"], found["extra"]) == (5, "stopped", {"recipe": "two"})
    assert [(s["name"], s["state"]) for s in found["stages"]] == [
        ("weak", "finished"),
        ("strong", "waiting"),
    ]
    finish(start(tmp_path / "strong", [3]))
    assert (status(tmp_path)["step"], status(tmp_path)["finished"]) == (3, True)
    flip(tmp_path / "weak/checkpoints/step-00000005" / FILE, -1)
    assert [d.file for d in verify(tmp_path).damage] == [f"weak/checkpoints/step-00000005/{FILE}"]


def test_stages_and_single_runs_do_not_mix(tmp_path):
    start(tmp_path / "one").release()
    write_stages(tmp_path / "many", ["a"])
    with pytest.raises(SurefootError, match="holds a single run"):
        write_stages(tmp_path / "one", ["a"])
    with pytest.raises(SurefootError, match="several runs"):
        RunFolder(tmp_path / "many").claim()
    with pytest.raises(SurefootError, match="not a surefoot run folder"):
        write_stages(tmp_path, ["a"])
    (tmp_path / "many/stages.json").write_text(json.dumps({"format": 1, "stages": ["../one"]}))
    with pytest.raises(Damage):
        read_stages(tmp_path / "many")


def test_status_and_verify_import_nothing_heavy(tmp_path):
    start(tmp_path, [1]).release()
    code = (
        "import sys, surefoot, surefoot.folder.verify as v; surefoot.status(sys.argv[1]);"
        "v.verify(sys.argv[1]); print({'torch', 'numpy', 'fsspec'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True) == "set()\n"
