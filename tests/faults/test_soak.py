import runpy
from pathlib import Path

import pytest
from support.processes import Child


@pytest.mark.slow
def test_a_short_soak(tmp_path, capfd):
    main = runpy.run_path(str(Path(__file__).parents[2] / "scripts/soak.py"))["main"]
    assert Child(main, ["--kills", "10", "--folder", str(tmp_path)]).wait() == 0
    assert "10 kills" in capfd.readouterr().out
