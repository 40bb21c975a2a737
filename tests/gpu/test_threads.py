"""surefoot's threads use their rank's GPU, and `deterministic=True` reaches the libraries."""

import os
import threading

import pytest
import torch
from support.feeds import Noisy, Stream, contents, take
from support.supervised import events

import surefoot
from surefoot.data.workers import Crew, Workers


def test_the_saving_thread_waits_on_the_device_of_the_state(tmp_path, device, monkeypatch):
    seen, synchronize = set(), torch.cuda.Event.synchronize

    def noting(event):
        if threading.current_thread() is not threading.main_thread():
            seen.add(torch.cuda.current_device())
        synchronize(event)

    monkeypatch.setattr(torch.cuda.Event, "synchronize", noting)
    with surefoot.Run(tmp_path, {"model": torch.nn.Linear(2, 2).to(device)}, save_every=1) as run:
        list(run.steps(3))
    assert seen == {device.index}


class Counting:
    dataset = ()

    def __call__(self, request):
        return torch.full((3,), request[1])


def test_workers_answers_are_pinned_in_a_thread_on_the_ranks_device(device, monkeypatch):
    seen, pin = set(), torch.Tensor.pin_memory

    def noting(tensor):
        seen.add((threading.current_thread().name, torch.cuda.current_device()))
        return pin(tensor)

    monkeypatch.setattr(torch.Tensor, "pin_memory", noting)
    with torch.cuda.device(device):
        workers = Workers(Counting(), Crew(2, pin_memory=True), 0, 0, 0)
    answers = list(workers.answers((number, (0, number)) for number in range(7)))
    workers.close()
    assert [(n, int(each[0]), each.is_pinned()) for n, each in answers] == [
        (n, n, True) for n in range(7)
    ]
    assert seen == {("surefoot-pinning", device.index)}
    assert "surefoot-pinning" not in [each.name for each in threading.enumerate()]


def test_deterministic_reaches_nccl_and_flash_attention(tmp_path, device, monkeypatch):
    for name in ("NCCL_ALGO", "FLASH_ATTENTION_DETERMINISTIC"):
        monkeypatch.delenv(name, raising=False)
    seen = []

    def loss_fn(model, batch):
        seen.append(os.environ.get("FLASH_ATTENTION_DETERMINISTIC"))
        return model(batch).sum()

    options = {"device": device, "batch_size": 2, "deterministic": True}
    trainer = surefoot.Trainer(tmp_path, torch.nn.Linear(2, 1), loss_fn, **options)
    assert os.environ["NCCL_ALGO"] == "^NVLS"
    trainer.fit(torch.ones(2, 2))
    assert seen == ["1"] and "FLASH_ATTENTION_DETERMINISTIC" not in os.environ


def test_deterministic_kernels_that_only_warn_are_not_level_1(tmp_path, device):
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        for steps in (1, 2):
            with surefoot.Run(tmp_path, {"weights": torch.ones(2, device=device)}) as run:
                list(run.steps(steps))
    finally:
        torch.use_deterministic_algorithms(False)
    assert [each["level"] for each in events(tmp_path, "resume")] == [2]


def test_a_compiled_models_outputs_are_read_before_its_next_call_reuses_them(
    tmp_path, device, monkeypatch
):
    def as_cuda_graphs(model, **options):
        memory = torch.zeros((), device=device)
        return lambda batch: memory.copy_(model(batch).mean())

    monkeypatch.setattr(torch, "compile", as_cuda_graphs)
    model, data = torch.nn.Linear(2, 1), torch.arange(16.0).view(8, 2)
    expected = model(data).mean().item()
    options = {"device": device, "batch_size": 2, "compile": {"mode": "reduce-overhead"}}
    trainer = surefoot.Trainer(tmp_path, model, lambda model, batch: model(batch), **options)
    assert trainer.evaluate(data)["loss"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("kind", [Noisy, Stream])
def test_a_loader_with_workers_pins_nothing_on_the_training_thread(device, kind, monkeypatch):
    threads, pin = set(), torch.Tensor.pin_memory
    monkeypatch.setattr(
        torch.Tensor, "pin_memory", lambda t: threads.add(threading.current_thread()) or pin(t)
    )
    loaders = [
        torch.utils.data.DataLoader(kind(7), 2, num_workers=1, pin_memory=pins)
        for pins in (True, False)
    ]
    assert contents(take(loaders[0], 6)) == contents(take(loaders[1], 6))
    assert threads and threading.main_thread() not in threads
