"""Trackers under a real run that is killed."""

import torch
from support import trackers as read
from support.processes import Child, die, wait_until

import surefoot


def train(folder, trackers, kill_at=None):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    state = {"model": model, "optimizer": optimizer}
    with surefoot.Run(folder, state=state, seed=0, save_every=10, trackers=trackers) as run:
        for step in run.steps(25):
            if step == kill_at:
                wait_until(lambda: (folder / "checkpoints" / "step-00000010").exists())
                wait_until(lambda: has_step(folder, kill_at))
                die()
            loss = model(torch.randn(8, 4)).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            run.log(loss=loss, odd=step % 2 == 1)


def has_step(folder, step):
    table, events = folder / "metrics.csv", list(folder.glob("tensorboard/*"))
    if not (table.exists() and events and f"\n{step}," in table.read_text()):
        return False
    return any(point[1] == step for point in read.in_tensorboard(folder))


def test_saved_at_10_and_killed_at_14_gives_one_point_a_step_and_the_same_bits(tmp_path):
    plain, tracked, trackers = tmp_path / "plain", tmp_path / "tracked", ["csv", "tensorboard"]
    assert Child(train, plain, ()).wait() == 0
    assert Child(train, tracked, trackers, kill_at=14).wait() == -9
    assert Child(train, tracked, trackers).wait() == 0
    truth = read.in_log(plain)
    assert len(truth) == 50
    assert read.in_csv(tracked) == read.in_tensorboard(tracked) == truth
    assert surefoot.status(tracked)["fingerprint"] == surefoot.status(plain)["fingerprint"]

    # A finished run fills in a tracker that it did not have.
    assert Child(train, plain, "csv").wait() == 0
    assert read.in_csv(plain) == truth
