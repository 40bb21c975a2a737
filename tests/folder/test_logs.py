import errno
import json
import os
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.folders import save, start

from surefoot.errors import StorageError
from surefoot.folder import logs
from surefoot.folder.folder import RunFolder
from surefoot.storage import disk


def test_lines_are_strict_json(tmp_path):
    folder = RunFolder(tmp_path)
    folder.metrics.append(1, {"loss": float("nan"), "step": 9, 'a\n"b': [float("inf"), 0.1]})
    folder.events.append(1, "skip", reason={"norm": float("-inf")})
    folder.release()
    metrics, event = (
        json.loads((tmp_path / f"{n}.jsonl").read_text()) for n in ("metrics", "events")
    )
    assert metrics == {"step": 1, "loss": None, 'a\n"b': [None, 0.1]}
    assert event.pop("time") > 0
    assert event == {"step": 1, "event": "skip", "reason": {"norm": None}}


def test_plain_numbers_are_spelled_as_the_json_encoder_spells_them(tmp_path):
    lines = [{"top 5%": 1e-7, 'é"\n': 2**70, "%s": -0.0}, {"flag": True}, {"a": 1e308, "b": 1e308}]
    log = RunFolder(tmp_path).metrics
    for values in lines:
        log.append(1, values)
    log.close()
    expected = [json.dumps({"step": 1} | values) for values in lines]
    assert (tmp_path / "metrics.jsonl").read_text().splitlines() == expected


def test_a_log_torn_at_any_byte_loses_only_that_line(tmp_path):
    records = [{"step": step, "loss": step / 4} for step in (1, 2, 3)]
    lines = [json.dumps(record) + "\n" for record in records]
    text = "".join(lines)
    for size in range(len(text) + 1):
        (tmp_path / "metrics.jsonl").write_text(text[:size])
        whole = [r for r, line in zip(records, lines, strict=True) if line[:-1] in text[:size]]
        log = RunFolder(tmp_path).metrics
        assert list(log.read()) == whole
        assert log.tail() == (whole[-1] if whole else {})
        log.append(4, {})
        log.close()
        assert (tmp_path / "metrics.jsonl").read_text() == "".join(
            lines[: len(whole)]
        ) + '{"step": 4}\n'


@given(
    steps=st.lists(st.integers(0, 9)).map(sorted), to=st.integers(0, 9), block=st.integers(1, 80)
)
def test_rewind_splits_the_log_at_a_step(tmp_path_factory, steps, to, block):
    records = [{"step": step, f"key{i}": i} for i, step in enumerate(steps)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logs, "_BLOCK_BYTES", block)
        patch.setattr(disk, "fsync", lambda fd: None)
        log = RunFolder(tmp_path_factory.mktemp("log")).metrics
        for record in records:
            log.append(record["step"], record)
        last = [record for record in records if record["step"] == steps[-1]]
        assert log.tail() == {key: value for record in last for key, value in record.items()}
        assert log.rewind(to) == [record for record in records if record["step"] > to]
        assert list(log.read()) == [record for record in records if record["step"] <= to]
        log.close()


def test_rewind_passes_over_what_a_power_cut_leaves(tmp_path, caplog):
    path = tmp_path / "metrics.jsonl"
    path.write_bytes(b'{"step": 1}\n{"step": 2}\n{"st\0\0\0\0": 4}\n7\n{"step": 5}\n\0\0\0')
    log = RunFolder(tmp_path).metrics
    assert [record["step"] for record in log.read()] == [1, 2, 5]
    assert log.rewind(1) == [{"step": 2}, {"step": 5}]
    assert "passed over 2 line" in caplog.text and "dropped 2 line" in caplog.text
    log.close()
    assert path.read_bytes() == b'{"step": 1}\n'


def test_resuming_reads_only_the_end_of_a_long_log(tmp_path, monkeypatch):
    lines = (f'{{"step": {step}, "loss": 0.123456789}}\n' for step in range(100_000))
    (tmp_path / "metrics.jsonl").write_text("".join(lines))
    sizes, read = [], disk.read
    monkeypatch.setattr(
        disk, "read", lambda fd, at, out: sizes.append(len(out)) or read(fd, at, out)
    )
    log = RunFolder(tmp_path).metrics
    assert len(log.rewind(99_989)) == 10
    assert log.tail()["step"] == 99_989
    log.close()
    assert sum(sizes) < 200_000


def test_a_line_after_a_failed_write_stands_alone(tmp_path, monkeypatch):
    def fill(fd, buffers):
        os.write(fd, buffers[0][:5])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    log = RunFolder(tmp_path).events
    with monkeypatch.context() as patch, pytest.raises(StorageError, match="full"):
        patch.setattr(disk, "write", fill)
        log.append(1, "lost")
    log.append(2, "stop")
    assert [event["event"] for event in log.read()] == ["stop"]
    log.close()


@pytest.mark.parametrize("scheme", ["", "memory:/"])
def test_lines_appended_during_commits_all_arrive(tmp_path, scheme):
    folder = start(f"{scheme}{tmp_path}")
    saver = threading.Thread(target=lambda: [save(folder, step) for step in range(5)])
    saver.start()
    count = 0
    while saver.is_alive() and count < 20_000:
        folder.metrics.append(count, {})
        count += 1
    saver.join()
    with open(folder.metrics.path) as followed:
        assert len(followed.readlines()) == count
    folder.release()
    assert [r["step"] for r in RunFolder(folder.location).metrics.read()] == list(range(count))
