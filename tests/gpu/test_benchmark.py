"""The GPU benchmark still runs. Its timings are not tested."""

from pathlib import Path

from support.gpus import needs
from support.processes import Child


@needs(1)
def test_it_prints_its_table(tmp_path, capfd, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    from benchmarks.gpu import main

    status = Child(main, ["--quick", "--folder", str(tmp_path)]).wait()
    out, err = capfd.readouterr()
    assert status == 0, err
    assert "| Trainer, with one save" in out and not any(tmp_path.iterdir())
