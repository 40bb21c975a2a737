"""Where state comes back to, and how much of it a save brings to the host."""

import weakref

import pytest
import torch
from support.training import Crash
from torch import nn

import surefoot
from surefoot.checkpoint import snapshot
from surefoot.storage.store import CHUNK_BYTES

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def loop(folder, state, step=lambda number: None, *, steps=1, **options):
    with surefoot.Run(folder, state, seed=0, progress=False, **options) as run:
        for number in run.steps(steps):
            step(number)


class Offloaded(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["on_host"] = parameter.detach().cpu()
            self.state[parameter]["norm"] = parameter.detach().norm()


class Keeper:
    value = None

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def test_state_returns_to_the_device_that_it_was_on(tmp_path, device):
    def build():
        model = nn.Linear(2, 2, device=device)
        model.register_buffer("sent", torch.ones(1))
        values = {"sent": torch.ones(1), "fetched": torch.ones(1, device=device)}
        optimizer = Offloaded(model.parameters())
        return {"model": model, "optimizer": optimizer, "values": values, "keeper": Keeper()}

    def step(_):
        values, model = state["values"], state["model"]
        values.update(sent=values["sent"].to(device), fetched=values["fetched"].cpu())
        values["made"] = state["keeper"].value = torch.ones(1, device=device)
        model.sent = model.sent.to(device)
        model.register_buffer("made", torch.ones(1, device=device))
        state["optimizer"].step()

    def places():
        model, kept = state["model"], {"kept": state["keeper"].value}
        moments = state["optimizer"].state[model.weight]
        groups = (state["values"], model.state_dict(), moments, kept)
        return [{key: tensor.device for key, tensor in each.items()} for each in groups]

    state = build()
    loop(tmp_path, state, step)
    wanted, state = places(), build()
    loop(tmp_path, state)
    assert places() == wanted


def test_state_follows_a_script_that_builds_on_another_device(tmp_path, device):
    for steps, place in enumerate(map(torch.device, ("cpu", device, "cpu")), 1):
        model, values = nn.Linear(2, 2, device=place), {"sum": torch.zeros(2, device=place)}
        optimizer = torch.optim.Adam(model.parameters())

        def step(_, model=model, values=values, optimizer=optimizer):
            values["sum"] = values["sum"] + model.bias.detach()
            model(values["sum"]).sum().backward()
            optimizer.step()

        loop(
            tmp_path, {"model": model, "optimizer": optimizer, "values": values}, step, steps=steps
        )
        assert optimizer.state[model.bias]["exp_avg"].device == values["sum"].device == place


@pytest.mark.parametrize("frozen", ["share", "reference"])
def test_frozen_tensors_stay_on_the_device_until_one_changes(tmp_path, device, waits, frozen):
    def start(crash_at):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(9))).to(device)
        model[:-1].requires_grad_(False)

        def step(number):
            counts[number] = len(waits)  # one for this step's record, and one for its save
            if number == crash_at:
                raise Crash
            if number == 4:
                model[0].weight.data[0, :2] = model[0].weight.data[0, :2].flip(0)
            waits.clear()

        loop(tmp_path, {"model": model}, step, steps=6, save_every=1, frozen=frozen)
        return model

    counts = {}
    with pytest.raises(Crash):
        start(2)
    model = start(None)
    assert [counts[1], counts[3], counts[4]] == [2, 2, 2]
    assert torch.equal(surefoot.load_weights(tmp_path)["0.weight"], model[0].weight.cpu())


def test_a_blocking_save_holds_one_tensor_at_a_time(tmp_path, device, monkeypatch):
    copies, most, plain = [], [], snapshot.plain

    def counted(tensor):
        copy = plain(tensor)
        copies.append(weakref.ref(copy.untyped_storage()))
        most.append(sum(each() is not None for each in copies))
        return copy

    monkeypatch.setattr(snapshot, "plain", counted)
    # Smaller ones than a chunk are written together.
    tensors = [torch.zeros(CHUNK_BYTES, dtype=torch.uint8, device=device) for _ in range(4)]
    loop(tmp_path, {"tensors": tensors}, background_save=False)
    assert len(most) == 8 and max(most) <= 2  # the writer lets go of one as it gets the next
