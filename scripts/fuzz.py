"""Feed damaged files to surefoot's own parsers. Each must give a result or a clear error.

    python scripts/fuzz.py --seconds 600 --keep findings
    python scripts/fuzz.py importer --seed 7

Sound files are changed at random, in their bytes and in their structure, under a cap on memory and
on the time for one input. An input that ends in any other way is kept, and the exit status is 1.
"""

import argparse
import copy
import gzip
import io
import json
import logging
import random
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
import warnings
import zipfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import safetensors.torch
import torch

import surefoot
from surefoot.folder import document
from surefoot.recipes import files

SECONDS_AN_INPUT = 20
WORDS = [
    *(
        b'"',
        b",",
        b"\t",
        b";",
        b"|",
        b"\n",
        b"\r",
        b"\0",
        b"\\",
        b"{",
        b"}",
        b"[",
        b"]",
        b">",
        b"=",
    ),
    *(b"NaN", b"NA", b"null", b"-1", b"1e999", b"9" * 5000, b"1,234", b"\xff\xfe", b"\xef\xbb\xbf"),
    *(b"\\ud800", b"[" * 2000, b"test", b"label", "²٣".encode(), b"\xff\xff\xff\x7f"),
]
VALUES = [
    *(None, True, -1, 0, 1, 2**31, 2**70, 0.5, float("nan"), "", "x", "../x", "\ud800"),
    *([], {}, [[]], [None], [-1], [2**40, 2**40], {"": {}}, {"step": "x"}),
]
TENSORS = [torch.zeros(0), torch.tensor(1j), torch.tensor(torch.nan), torch.ones(2, 3).bool()]


class TooSlow(BaseException):
    """Not an Exception, which a parser might turn into a clear error."""


def changed_bytes(data, draw):
    data = bytearray(data)
    for _ in range(draw.choice([1, 1, 2, 8])):
        at, size = draw.randrange(len(data) + 1), draw.choice([1, 1, 2, 8, 64])
        source = draw.randrange(len(data) + 1)
        new = draw.choice([b"", draw.randbytes(size), draw.choice(WORDS), data[source:][:size]])
        data[at : at + draw.choice([0, len(new), size])] = new
    return bytes(data[: draw.randrange(len(data) + 1)] if draw.random() < 0.05 else data)


def changed_tree(tree, draw, values=VALUES):
    """A copy with one value replaced, dropped, or moved to another key."""
    tree = node = copy.deepcopy(tree)
    while node:
        key = draw.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if isinstance(node[key], dict | list) and node[key] and draw.random() < 0.75:
            node = node[key]
            continue
        old, how = node.pop(key), draw.random()
        if isinstance(node, list) and how < 0.8:
            node.insert(key, copy.deepcopy(draw.choice(values)))
        elif how < 0.7:
            node[key] = copy.deepcopy(draw.choice(values))
        elif how < 0.8:
            node[draw.choice(["", "x", "step", "state", 0])] = old
        break
    return tree


def saved(content, **options):
    torch.save(content, file := io.BytesIO(), **options)
    return file.getvalue()


def importer(scratch):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    adam = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.StepLR(adam, 2).state_dict()
    model(torch.eye(2)).sum().backward()
    adam.step()
    weights, state = dict(model.state_dict()), adam.state_dict()
    training = {"optimizer": state, "scheduler": schedule, "epoch": 1}
    progress = {"epoch_loop.batch_progress": {"is_last_batch": True}, "epoch_progress": {}}
    lightning = {"optimizer_states": [state], "lr_schedulers": [schedule], "global_step": 1}
    layouts = [
        weights,
        {
            "lm.weight": torch.eye(2),
            "transformer.weight": torch.eye(2),
            "score.weight": torch.eye(2),
        },
        {"model": weights, "training": state, "scheduler": schedule, "local_epoch": 1},
        {"model": weights, **training, "global_step": 1, "best_value": 0.5},
        {"model": weights, "optimizer": state, "scheduler": schedule, "step": 4},
        {"state_dict": weights, **training},
        {"state_dict": weights, **training, "step": 1, "batch_total": 4, "data_split_i": 0},
        {"state_dict": weights, **lightning, "loops": {"fit_loop": progress}},
        {"MODEL_STATE": weights, "EPOCHS_RUN": 1, "last_batch_idx": 3, "rng": {}},
    ]

    def make(draw):
        content, how = draw.choice(layouts), draw.random()
        if how < 0.45:
            return "old.pt", saved(changed_tree(content, draw, VALUES + TENSORS))
        if how < 0.55:
            return "old.safetensors", changed_bytes(safetensors.torch.save(weights), draw)
        if how < 0.75:
            older = {"_use_new_zipfile_serialization": draw.random() < 0.3}
            return "old.pt", changed_bytes(saved(content, **older), draw)
        # The pickle alone, under a checksum that is right again.
        sound, packed = zipfile.ZipFile(io.BytesIO(saved(content))), io.BytesIO()
        with zipfile.ZipFile(packed, "w") as archive:
            for name in sound.namelist():
                data = sound.read(name)
                archive.writestr(name, changed_bytes(data, draw) if name.endswith(".pkl") else data)
        return "old.pt", packed.getvalue()

    def parse(path):
        shutil.rmtree(scratch / "run", ignore_errors=True)
        str(surefoot.import_checkpoint(path, scratch / "run"))

    return make, parse


def manifests(scratch):
    with surefoot.Run(scratch / "run", {"model": torch.nn.Linear(2, 2)}, progress=False) as run:
        for _ in run.steps(1):
            pass
    path = max((scratch / "run").glob("checkpoints/*/manifest.json"))
    sound = path.read_bytes()
    content = {k: v for k, v in json.loads(sound).items() if k not in ("format", "checksum")}

    def make(draw):
        if draw.random() < 0.8:  # under a checksum that is right, so that the parser goes on
            with suppress(surefoot.SurefootError):
                return path.name, document.dump(changed_tree(content, draw), path.name)
        return path.name, changed_bytes(sound, draw)

    def parse(changed):
        shutil.copy(changed, path)
        surefoot.status(scratch / "run")
        surefoot.load_weights(scratch / "run")

    return make, parse


def readers(scratch):
    import pyarrow.parquet
    import soundfile

    from surefoot.recipes.speech.lists import read_corpus
    from surefoot.recipes.speech.settings import Settings

    marks = ["train", "train", "train", "train", "valid", "test"]
    rows = [{"text": f"MKV {'L' * i}", "label": i % 2, "split": m} for i, m in enumerate(marks)]
    clips = [{"audio_filepath": "wavs/a.wav", "text": "a", "offset": 0.1, "duration": 0.2}] * 4
    (scratch / "wavs").mkdir()
    soundfile.write(scratch / "wavs/a.wav", [0.1] * 4000, 8000)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), parquet := io.BytesIO())

    def lines(form):
        return "".join(form.format(**row) + "\n" for row in rows)

    texts = {
        "a.csv": "text,label,split\n" + lines('"{text}",{label},{split}'),
        "a.tsv": lines("{text}\t{label}.5"),
        "a.txt": "Title\ntext;label\n" + lines("{text};{label},5"),
        "a.fasta": lines(">p label={label} SET={split}\n{text}"),
        "a.smi": "text label\n" + lines("CCO {label}"),
        "a.jsonl": "\n".join(map(json.dumps, rows)),
        "manifest.json": "\n".join(map(json.dumps, clips)),
        "metadata.csv": 'a|"One|one\n' * 4,
    }
    samples = {name: text.encode() for name, text in texts.items()}
    samples |= {"a.parquet": parquet.getvalue(), "a.csv.gz": gzip.compress(samples["a.csv"])}
    by_column = {key: [row[key] for row in rows] for key in rows[0]}
    trees = [rows, {"data": rows}, by_column, {k: dict(enumerate(v)) for k, v in by_column.items()}]
    trees += [[[row["text"], row["label"]] for row in rows]]

    def make(draw):
        if draw.random() < 0.25:
            name, tree = draw.choice([("manifest.json", clips), *(("a.json", t) for t in trees)])
            return name, json.dumps(changed_tree(tree, draw)).encode()
        name = draw.choice(list(samples))
        return name, changed_bytes(samples[name], draw)

    def parse(path):
        if path.name in ("manifest.json", "metadata.csv"):
            read_corpus(path, Settings(skip_bad_rows=True))
            return
        with suppress(surefoot.SurefootError):
            files.read_corpus(path, skip_bad_rows=True, split_column="auto")
        for kind in ("number", "label"):
            columns = [files.Column("text"), files.Column("label", kind=kind)]
            with suppress(surefoot.SurefootError):
                files.read_rows(path, columns)
        found = files.read_splits(path, columns, seed=0, skip_bad_rows=True, split_column="auto")
        files.Classes.of(found.rows)

    return make, parse


TARGETS = {"importer": importer, "manifest": manifests, "readers": readers}


def fuzz(name, scratch, options):
    """Counts how the inputs ended, and keeps the first of each kind of failure."""
    make, parse = TARGETS[name](scratch)
    draw, ended, failures = random.Random(options.seed), Counter(), set()
    deadline = time.monotonic() + options.seconds
    while time.monotonic() < deadline and ended.total() != options.inputs:
        file, data = make(draw)
        (scratch / file).unlink(missing_ok=True)  # the last one may still be mapped
        (scratch / file).write_bytes(data)
        signal.setitimer(signal.ITIMER_PROF, SECONDS_AN_INPUT)
        try:
            parse(scratch / file)
            ended["results"] += 1
        except surefoot.SurefootError:
            ended["clear errors"] += 1
        except (Exception, TooSlow) as error:
            ended["failures"] += 1
            frames = traceback.extract_tb(error.__traceback__)
            place = [frame for frame in frames if "surefoot" in frame.filename][-1:] or frames[-1:]
            kind = f"{type(error).__name__} at {place[0].filename}:{place[0].lineno}"
            if kind not in failures:
                failures.add(kind)
                kept = options.keep / f"{name}-{options.seed}-{ended.total()}" / file
                kept.parent.mkdir(parents=True, exist_ok=True)
                kept.write_bytes(data)
                print(f"{kept}: {kind}: {error!r:.200}", flush=True)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
    return ended


def too_slow(*_):
    raise TooSlow


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("targets", nargs="*", help=f"of {', '.join(TARGETS)}; default: all")
    parser.add_argument("--seconds", type=float, default=600, help="for each target")
    parser.add_argument("--inputs", type=int, help="stop each target after this many")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--megabytes", type=int, default=2048, help="memory beyond the start's")
    parser.add_argument("--keep", type=Path, default=Path("fuzz-findings"))
    options = parser.parse_args(argv)
    if unknown := set(options.targets) - set(TARGETS):
        parser.error(f"There is no target {min(unknown)}.")

    logging.disable()
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGPROF, too_slow)
    cap = psutil.Process().memory_info().vms + options.megabytes * 2**20
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    failures = 0
    for name in options.targets or TARGETS:
        with tempfile.TemporaryDirectory() as scratch:
            ended = fuzz(name, Path(scratch), options)
        counts = ", ".join(f"{ended[k]:,} {k}" for k in ("results", "clear errors", "failures"))
        print(f"{name}: {ended.total():,} inputs: {counts}", flush=True)
        failures += ended["failures"]
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
