"""A copy to memory is not a save, and may not refuse the state."""

from support import supervised
from support.supervised import training

import surefoot


def test_a_value_that_cannot_be_stored_may_be_there_between_saves(tmp_path):
    body = """
        values = {}
        with surefoot.Run(f"{HERE}/run", {"values": values}, save_every=4) as run:
            for step in run.steps(8):
                values["x"] = None if step % 4 == 3 else object()
    """
    ended = supervised.run(tmp_path, training(body)).ok()
    assert "Traceback" not in ended.err and surefoot.status(tmp_path / "run")["step"] == 8
