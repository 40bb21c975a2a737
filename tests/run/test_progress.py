import logging
import os
import pty
import re
import sys

from support.processes import Child

import surefoot


def job(folder):
    with surefoot.Run(folder, state={"counts": {}}) as run:
        for _ in run.batches(list(range(20)), 5, epochs=2):
            run.log(loss=0.25)


def test_a_log_file_gets_plain_lines(tmp_path, capfd):
    def without_logging():
        logging.root.handlers.clear()
        job(tmp_path)

    assert Child(without_logging).wait() == 0
    text = capfd.readouterr().err
    assert re.search(r"step 8/8  epoch 2  loss 0.25  [\d,.]+ samples/s", text)
    assert "\r" not in text and "\x1b" not in text


def test_a_terminal_gets_a_bar(tmp_path):
    ours, theirs = pty.openpty()

    def on_a_terminal():
        os.environ.update(COLUMNS="120", TERM="xterm")
        sys.stderr = os.fdopen(theirs, "w", encoding="utf-8")
        job(tmp_path)

    assert Child(on_a_terminal).wait() == 0
    text = os.read(ours, 1 << 16).decode(errors="replace")
    os.close(ours)
    os.close(theirs)
    assert "━" in text and "step 8/8" in text
