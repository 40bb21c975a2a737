"""Each tracker's points as (key, step, value), read back with the tool's own reader."""

import csv
import json
import math
import subprocess
import sys


def in_csv(folder):
    with open(folder / "metrics.csv", newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    cells = [(key, int(row["step"]), cell) for row in rows for key, cell in row.items()]
    return _points((key, step, float(cell)) for key, step, cell in cells if cell and key != "step")


def accumulator(folder, **options):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(str(folder / "tensorboard"), {"scalars": 0}, **options)


def in_tensorboard(folder, reader=None):
    # Without purging, this shows what the files really hold.
    reader = (reader or accumulator(folder, purge_orphaned_data=False)).Reload()
    keys = reader.Tags()["scalars"]
    return _points((key, event.step, event.value) for key in keys for event in reader.Scalars(key))


def mlflow_runs():
    from mlflow import MlflowClient

    client = MlflowClient()
    return client, client.search_runs([one.experiment_id for one in client.search_experiments()])


def in_mlflow(folder):
    client, runs = mlflow_runs()
    histories = [client.get_metric_history(r.info.run_id, k) for r in runs for k in r.data.metrics]
    return _points((one.key, one.step, one.value) for history in histories for one in history)


def wandb_records(folder):
    for file in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", str(file)]
        done = subprocess.run(command, capture_output=True, text=True)
        yield from map(json.loads, done.stdout.splitlines())


def in_wandb(records):
    rows = [record["history"]["item"] for record in records if record["type"] == "history"]
    cells = [(key, row["_step"], value) for row in rows for key, value in row.items()]
    return _points((key, step, float(value)) for key, step, value in cells if key[0] != "_")


def in_log(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    cells = [(key, line["step"], value) for line in lines for key, value in line.items()]
    return _points(cell for cell in cells if cell[0] != "step")


def _points(points):
    points = [
        (k, s, None if value is None or math.isnan(value) else value) for k, s, value in points
    ]
    return sorted(points, key=lambda point: point[:2])
