"""Real SIGKILL at random moments. Saves are so close together that many kills land inside one."""

import time
from functools import partial

import pytest
import torch
from support.processes import Child
from support.training import (
    Augmented,
    cross_entropy,
    noisy_model,
    outcome,
    run_with_kills,
    seeded,
    trainer,
)
from torch.utils.data import DataLoader

import surefoot

STEPS = 36


def slowly(model, batch):
    time.sleep(0.003)
    return cross_entropy(model, batch)


def parts():
    model = seeded()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
    return model, optimizer, scheduler, dict(model=model, optimizer=optimizer, scheduler=scheduler)


def batches_form(folder, workers):
    model, optimizer, scheduler, state = parts()
    with surefoot.Run(folder, state=state, seed=0, save_every=2) as run:
        for batch in run.batches(Augmented(), batch_size=8, epochs=6, workers=workers):
            loss = slowly(model, batch)
            loss.backward()
            if (run.step + 1) % 3 == 0:
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            run.log(loss=loss)


def epochs_form(folder, workers):
    model, optimizer, scheduler, state = parts()
    loader = DataLoader(Augmented(), batch_size=8, shuffle=True, num_workers=workers)
    with surefoot.Run(folder, state=state, seed=0, save_every=2) as run:
        for _ in run.epochs(6):
            model.train()
            for batch in run.batches(loader):
                loss = slowly(model, batch)
                loss.backward()
                if (run.step + 1) % 4 == 0:  # straddles the ends of epochs
                    optimizer.step()
                    optimizer.zero_grad()
                run.log(loss=loss)
            model.eval()
            run.log(validation=model(torch.randn(4, 6)).sum())
            scheduler.step()


def steps_form(folder, workers):
    model, optimizer, _, state = parts()
    data = Augmented()
    with surefoot.Run(folder, state=state, seed=0, save_every=2) as run:
        for step in run.steps(STEPS):
            picked = [data[index] for index in torch.randint(len(data), (8,))]
            loss = slowly(model, torch.utils.data.default_collate(picked))
            loss.backward()
            if step % 2:
                optimizer.step()
                optimizer.zero_grad()
            run.log(loss=loss)


def trainer_form(folder, workers):
    options = dict(micro_batch_size=4, clip_norm=1.0, best="min:loss", eval_every=5)
    scheduler = {"name": "cosine", "warmup": 3}
    job = trainer(folder, slowly, noisy_model, scheduler=scheduler, save_every=2, **options)
    job.fit(Augmented(), Augmented(10), epochs=6, workers=workers)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("form", "workers"),
    [(form, workers) for form in (batches_form, epochs_form, trainer_form) for workers in (0, 2)]
    + [(steps_form, 0)],
)
def test_kills_change_no_bit_of_the_state_or_the_log(tmp_path, form, workers):
    assert Child(form, tmp_path / "straight", 0).wait() == 0
    job = partial(form, workers=workers)
    landed = run_with_kills(job, tmp_path / "killed", last_step=STEPS - 6, kills=6, seed=workers)
    assert landed >= 2
    straight = outcome(tmp_path / "straight")
    assert straight["step"] == STEPS
    assert any(name.endswith("exp_avg_sq") for name in straight["tensors"])
    assert outcome(tmp_path / "killed") == straight
