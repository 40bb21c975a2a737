import runpy
import sys
from pathlib import Path

import pytest
from support.processes import Child
from support.training import Augmented, trainer

import surefoot
from surefoot.folder import document


def test_a_short_fuzz(tmp_path, capfd):
    main = runpy.run_path(str(Path(__file__).parents[2] / "scripts/fuzz.py"))["main"]
    words = ["--inputs", "100", "--keep", str(tmp_path)]
    assert Child(lambda: sys.exit(main(words))).wait() == 0
    assert capfd.readouterr().out.count(": 100 inputs") == 3


@pytest.mark.parametrize("entries", [[1], ["x"], 7])
def test_a_manifest_whose_entries_are_not_by_name_is_refused(tmp_path, entries):
    trainer(tmp_path).fit(Augmented(8), steps=1)
    path = max(tmp_path.glob("checkpoints/*/manifest.json"))
    content = document.load(path.read_bytes(), path.name)
    content["state"]["entries"] = entries
    path.write_bytes(document.dump(content, path.name))
    with pytest.raises(surefoot.SurefootError, match="does not list its entries"):
        surefoot.load_weights(tmp_path)
