"""The two trackers that write plain files, and the follower, all in this process."""

import csv
import os
import random
import threading

import pytest
from support.trackers import accumulator, in_csv, in_tensorboard

from surefoot.trackers.follower import Follower, open_sink
from surefoot.trackers.sink import Line, Order


def sink(name, folder, run_id="abc"):
    return open_sink(Order(name, {}, "", str(folder), run_id, "run", {}))


def losses(steps, offset=0.0):
    return [Line(step, {"loss": step + offset}) for step in steps]


def points(lines):
    cells = [(key, step, value) for step, values in lines for key, value in values.items()]
    return sorted(cells, key=lambda cell: cell[:2])


@pytest.mark.parametrize(("name", "read"), [("csv", in_csv), ("tensorboard", in_tensorboard)])
def test_any_mix_of_cuts_kills_and_new_keys_ends_equal_to_the_log(name, read, tmp_path):
    chance = random.Random(0)
    log, writer = losses([1]), sink(name, tmp_path)
    writer.resume([log])
    for turn in range(60):
        step = log[-1].step
        if chance.random() < 0.5:
            # A second line for the last step, under a new key, and then more steps.
            late = Line(step, {f"key {turn}": chance.choice([None, 0.5])})
            new = [late, *losses(range(step + 1, step + chance.randint(1, 6)), turn)]
            log += new
            writer.write(new)
        else:
            if chance.random() < 0.5:
                newest = max(path for path in tmp_path.rglob("*") if path.is_file())
                os.truncate(newest, chance.randrange(newest.stat().st_size))
                writer = sink(name, tmp_path)
            back = chance.randint(max(1, step - 4), step)
            log = [line for line in log if line.step <= back]
            log += losses(range(back + 1, back + chance.randint(1, 3)), turn)
            writer.resume(log[at : at + 7] for at in range(0, len(log), 7))
        assert read(tmp_path) == points(log)


def test_csv_has_a_row_for_each_step_and_no_formula(tmp_path):
    keys = ["=1+1", "+1", "-1", "@A1", " =1", "\t=1", "'=1+1", 'a,"b"\n=c', "a\r=b", "损失"]
    writer = sink("csv", tmp_path)
    writer.resume([[Line(1, dict.fromkeys(keys, -1.5))]])
    writer.write([Line(1, {"late": None}), Line(2, {"损失": 2})])
    with open(tmp_path / "metrics.csv", newline="", encoding="utf-8") as file:
        assert list(csv.reader(file)) == [
            ["step", *(f"'{key}" for key in keys[:7]), *keys[7:], "late"],
            ["1", *["-1.5"] * 10, "nan"],
            ["2", *[""] * 9, "2", ""],
        ]
    assert os.listdir(tmp_path) == ["metrics.csv"]


def test_a_running_tensorboard_follows_a_rollback_and_keeps_old_times(tmp_path):
    writer = sink("tensorboard", tmp_path)
    writer.resume([losses(range(1, 15))])
    running = accumulator(tmp_path).Reload()
    before = running.Scalars("loss")
    log = losses(range(1, 11)) + losses(range(11, 13), 0.5)
    writer.resume([log])
    assert in_tensorboard(tmp_path, running) == points(log)
    assert accumulator(tmp_path).Reload().Scalars("loss")[:10] == before[:10]


def test_tensorboard_leaves_other_files_alone(tmp_path):
    sink("tensorboard", tmp_path, "other").resume([losses(range(1, 5))])
    sink("tensorboard", tmp_path).resume([])
    assert in_tensorboard(tmp_path) == points(losses(range(1, 5)))


def test_a_log_cut_and_regrown_under_the_follower_is_not_mixed_with_the_old_one(tmp_path):
    log, (inbox, outbox) = tmp_path / "metrics.jsonl", os.pipe()
    log.write_text('{"step":1,"a":1}\nnot json\n{"step":2,"a":1,"note":"x"}\n{"step":3,"a"')
    seen = []

    class Slow:
        def resume(self, history):
            seen.append([line for lines in history for line in lines])
            if len(seen) == 1:
                os.write(outbox, b"rewind\nstopped\n")
                log.write_text("".join(f'{{"step":{step},"a":2}}\n' for step in range(1, 9)))

        write = close = seen.append

    thread = threading.Thread(target=Follower(str(log), inbox).feed, args=(Slow(),), daemon=True)
    thread.start()
    thread.join(30)
    old, new = [Line(s, {"a": 1}) for s in (1, 2)], [Line(s, {"a": 2}) for s in range(1, 9)]
    assert seen == [old, new, "stopped"]
