"""Old checkpoints go on exactly as plain PyTorch would have."""

import json

import pytest
import torch
from support import exchange as ex
from support.command import surefoot as command
from torch import nn
from torch.optim import lr_scheduler

import surefoot
from surefoot import SurefootError

LAYOUTS = [
    (ex.hivemind, ex.two_groups, ex.decay, 7),
    (ex.saprot, ex.two_groups, ex.decay, 7),
    (ex.funasr, ex.one_group, ex.decay, 10),
    (ex.smi_ted, ex.one_group, None, 7),
    (ex.smi_ted, ex.one_group, None, 10),
    (ex.lightning, ex.one_group, ex.decay, 7),
    (ex.lightning, ex.two_groups, ex.decay, 10),
    (ex.hugging_face, ex.two_groups, ex.decay, 7),
    (ex.own_script, ex.two_groups, ex.decay, 7),
]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def imported(tmp_path, out):
    def imported(layout, job, **options):
        return surefoot.import_checkpoint(layout(job, tmp_path / "old"), out, **options)

    return imported


@pytest.mark.parametrize("loop", ["run", "trainer", "named"])
@pytest.mark.parametrize(("layout", "grouping", "schedule", "steps"), LAYOUTS)
def test_the_next_steps_equal_plain_pytorchs(
    imported, out, layout, grouping, schedule, steps, loop
):
    old = ex.plain(grouping, schedule, steps)
    assert imported(layout, old).step == surefoot.status(out)["step"] == steps
    ex.advance(old, 4)

    model = ex.Net(1)
    if loop == "run":
        ex.under_run(out, ex.plain(grouping, schedule, model=model), steps + 4)
    else:
        options = {"optimizer": lambda _: grouping(model), "scheduler": schedule}
        if loop == "named":
            decay = 0.1 if grouping is ex.two_groups else 0.0
            options["optimizer"] = {
                "name": "AdamW",
                "lr": 0.01,
                "weight_decay": decay,
                "fused": False,
            }
            options["scheduler"] = schedule and {"name": "StepLR", "step_size": 2, "gamma": 0.7}
        ex.trainer(out, model, **options).fit(ex.DATA, steps=steps + 4, shuffle=False)
    ex.assert_same(model, old.model)


@pytest.mark.parametrize("names", [("encoder", "decoder"), ("masked", "rebuild")])
def test_two_optimizers_become_phases(tmp_path, out, names):
    old = ex.plain(schedule=None)
    halves = {name: ex.one_group(half) for name, half in old.model.named_children()}

    def train(steps):
        for _ in range(steps):
            old.optimizer = halves["decoder" if old.step % 5 >= 3 else "encoder"]
            ex.advance(old, 1)

    train(7)
    optimizers = {f"OPTIMIZER_STATE_{name.upper()}": each for name, each in halves.items()}
    surefoot.import_checkpoint(ex.smi_ted(old, tmp_path / "old", optimizers), out)
    train(3)
    phases = [
        surefoot.Phase(
            names[1],
            when=lambda i: i.epoch_progress > 0.5,
            parameters=lambda m: m.decoder.parameters(),
        ),
        surefoot.Phase(names[0], parameters=lambda m: m.encoder.parameters()),
    ]
    adam = {"name": "AdamW", "lr": 0.01, "weight_decay": 0.0, "fused": False}
    new = ex.trainer(out, phases=phases, optimizer=adam)
    assert new.fit(ex.DATA, epochs=2, shuffle=False).step == 10
    ex.assert_same(new.model, old.model)


@pytest.mark.parametrize(
    "notes", [{"optimizer": "AdamW", "scheduler": {"name": "step"}}, {"training": {"seed": 1}}]
)
def test_settings_saved_beside_the_state_do_not_hide_it(tmp_path, out, notes):
    old = ex.plain(ex.one_group, ex.decay, 3)
    fields = {"model": old.model, "optimizer_state": old.optimizer, "lr_scheduler": old.scheduler}
    torch.save({k: v.state_dict() for k, v in fields.items()} | notes, tmp_path / "old.pt")
    report = surefoot.import_checkpoint(tmp_path / "old.pt", out)
    carried = [item.partition(":")[0] for item in report.carried]
    assert (report.step, carried) == (3, ["weights", "optimizer", "scheduler", "step"])


def test_state_follows_the_old_grouping_and_not_the_new_order(imported, out):
    old = ex.plain(steps=5)
    imported(ex.funasr, old)
    ex.advance(old, 1)

    def backwards(model):
        parameters = list(model.parameters())[::-1]
        groups = [{"params": parameters[:5]}, {"params": parameters[5:]}]
        return torch.optim.AdamW(groups, lr=0.01, weight_decay=0.0)

    new = ex.plain(backwards, seed=1)
    ex.under_run(out, new, 6)
    ex.assert_same(new.model, old.model)


def swapped(model):
    return torch.optim.AdamW([*model.decoder.parameters(), *model.encoder.parameters()])


def test_an_unknown_grouping_that_reads_two_ways_is_refused(imported, out):
    imported(ex.lightning, ex.plain(steps=3))
    with pytest.raises(SurefootError, match="does not guess"):
        ex.under_run(out, ex.plain(swapped), 4)


@pytest.mark.parametrize(("key", "more"), [("model", {"global_step": 3}), ("state_dict", {})])
def test_common_field_names_do_not_vouch_for_a_trainers_grouping(tmp_path, out, key, more):
    old = ex.plain(swapped, steps=3)
    content = {key: old.model.state_dict(), "optimizer": old.optimizer.state_dict(), **more}
    torch.save({**content, "scheduler": old.scheduler.state_dict(), "epoch": 0}, tmp_path / "a.pt")
    surefoot.import_checkpoint(tmp_path / "a.pt", out)
    with pytest.raises(SurefootError, match="does not guess"):
        ex.under_run(out, ex.plain(swapped), 4)


def test_the_order_of_an_index_is_not_taken_for_the_models(tmp_path, out):
    old = ex.plain(ex.two_groups, steps=3)
    folder, weights = ex.hugging_face(old, tmp_path / "old"), old.model.state_dict()
    (folder / "model.safetensors").unlink()
    files = {
        key: f"{key.partition('.')[0]}.bin" for key in sorted(weights)
    }  # as transformers sorts
    for name in set(files.values()):
        torch.save({key: t for key, t in weights.items() if files[key] == name}, folder / name)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    surefoot.import_checkpoint(folder, out)
    ex.advance(old, 1)
    new = ex.plain(ex.two_groups, seed=1)
    ex.under_run(out, new, 4)
    ex.assert_same(new.model, old.model)


def test_the_empty_momentum_that_older_torch_saved_is_no_state(imported, out):
    def sgd(model):
        return torch.optim.SGD(model.parameters(), lr=0.1)

    old = ex.plain(sgd, steps=3)
    old.optimizer.state.update({p: {"momentum_buffer": None} for p in old.model.parameters()})
    imported(ex.own_script, old)
    ex.advance(old, 1)
    new = ex.plain(sgd, seed=1)
    ex.under_run(out, new, 4)
    ex.assert_same(new.model, old.model)


def test_names_in_the_old_groups_settle_the_order(imported, out):
    def named(model):
        return torch.optim.AdamW(sorted(model.named_parameters()), lr=0.01, weight_decay=0.0)

    old = ex.plain(named, steps=3)
    imported(ex.own_script, old)
    ex.advance(old, 1)
    new = ex.plain(seed=1)
    ex.under_run(out, new, 4)
    ex.assert_same(new.model, old.model)


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (lambda m: torch.optim.AdamW(list(m.parameters())[1:]), "does not fit"),
        (lambda m: torch.optim.AdamW(list(m.parameters())[::-1]), "does not fit"),
        (lambda m: torch.optim.SGD(m.parameters(), momentum=0.9), "kept momentum_buffer"),
    ],
)
def test_state_that_does_not_fit_is_refused_with_a_way_out(tmp_path, out, optimizer, message):
    path = ex.funasr(ex.plain(optimizer, steps=5), tmp_path)
    surefoot.import_checkpoint(path, out)
    with pytest.raises(SurefootError, match=f"{message}.*--no-optimizer"):
        ex.under_run(out, ex.plain(), 6)
    surefoot.import_checkpoint(path, tmp_path / "again", optimizer=False)
    assert len(ex.under_run(tmp_path / "again", ex.plain(), 6)) == 1


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda m: torch.optim.Adafactor(m.parameters()),
        lambda m: torch.optim.SGD(m.parameters(), lr=0.1, momentum=0.9),
        lambda m: torch.optim.SGD(m.parameters(), lr=0.1),
        lambda m: torch.optim.Adam(m.decoder.parameters()),
    ],
)
def test_other_optimizers_carry_over(imported, out, optimizer):
    old = ex.plain(optimizer, steps=3)
    imported(ex.own_script, old)
    ex.advance(old, 2)
    new = ex.plain(optimizer, seed=1)
    ex.under_run(out, new, 5)
    ex.assert_same(new.model, old.model)


def test_an_old_schedule_goes_on_as_a_named_one(imported, out, caplog):
    def linear(optimizer):
        return lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 10)

    old = ex.plain(schedule=linear, steps=4)
    imported(ex.hivemind, old)
    ex.advance(old, 6)
    new = ex.trainer(out, optimizer=lambda _: ex.one_group(new.model), scheduler={"name": "linear"})
    new.fit(ex.DATA, epochs=2, shuffle=False)
    ex.assert_same(new.model, old.model)
    assert "goes from" not in caplog.text


def test_a_plateau_keeps_its_reductions_and_its_patience(imported, out):
    old, new = (ex.plain(schedule=None, steps=steps) for steps in (3, 0))
    old.scheduler, plateau = (
        lr_scheduler.ReduceLROnPlateau(j.optimizer, patience=1) for j in (old, new)
    )
    for score in (1, 2, 2, 2):
        old.scheduler.step(score)
    imported(ex.lightning, old)
    with surefoot.Run(out, {"model": new.model, "optimizer": new.optimizer, "plateau": plateau}):
        assert new.optimizer.param_groups[0]["lr"] == pytest.approx(0.001)
        assert (plateau.best, plateau.num_bad_epochs) == (1, 1)


def test_the_runs_own_settings_count_and_a_difference_is_told(imported, out, caplog):
    imported(ex.saprot, ex.plain(steps=4))
    ex.under_run(out, ex.plain(lambda model: ex.one_group(model, lr=0.001)), 5)
    assert ex.logged(out, "lr") == {5: pytest.approx(0.001 * 0.7**2)}
    assert "had lr=0.01, and optimizer has 0.001" in caplog.text


def test_rotary_buffers_of_another_length_are_dropped(imported, out):
    def rotary(length, seed):
        model = ex.Net(seed)
        model.rotary_emb = nn.Module()
        for name in ("cos", "sin"):
            model.rotary_emb.register_buffer(name, torch.full((length, 2), float(length)))
        return model

    old = ex.plain(steps=2, model=rotary(9, 0))
    assert "rotary_emb.cos" in str(imported(ex.hivemind, old))
    ex.advance(old, 1)
    new = ex.plain(model=rotary(3, 1))
    ex.under_run(out, new, 3)
    ex.assert_same(new.model.encoder, old.model.encoder)
    assert new.model.rotary_emb.cos.tolist() == [[3, 3]] * 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: setattr(m, "head", nn.Linear(4, 4)), "head.weight is new"),
        (lambda m: setattr(m.decoder, "LayerNorm", nn.Identity()), "LayerNorm.weight is gone"),
        (lambda m: setattr(m.decoder, "down", nn.Linear(4, 2)), r"had shape \[4, 4\]"),
    ],
)
def test_another_model_is_refused(imported, out, change, message):
    imported(ex.lightning, ex.plain(steps=1))
    model = ex.Net()
    change(model)
    with pytest.raises(SurefootError, match=f"{message}.*load_matching"):
        ex.under_run(out, ex.plain(model=model), 2)


@pytest.mark.parametrize("layout", [ex.lightning, ex.hugging_face, ex.smi_ted])
@pytest.mark.parametrize(("steps", "expected"), [(5, [1] * 5), (7, [1] * 3), (10, [])])
def test_epochs_count_those_of_the_old_run(imported, out, layout, steps, expected):
    imported(layout, ex.plain(steps=steps))
    with surefoot.Run(out, {"model": ex.Net()}, progress=False) as run:
        seen = [epoch for epoch in run.epochs(2) for _ in run.batches(ex.DATA, ex.BATCH)]
    assert seen == expected
    assert surefoot.status(out)["finished"]


def test_the_command_says_what_it_did(tmp_path, out):
    path = ex.smi_ted(ex.plain(schedule=None, steps=7), tmp_path / "old")
    text = command("import", path, "--out", out).ok().out
    carried, left = text.split("Not carried over:")
    assert all(word in carried for word in ("SMI-TED", "12 tensors", "optimizer", "step: 7"))
    assert all(word in left for word in ("random state", "hparams", "scheduler"))
    assert "after the first 2 batches of epoch 1" in left
    command("verify", out).ok()
    assert "already holds a run" in command("import", path, "--out", out).refused()
    assert "surefoot branch" in command("import", out, "--out", tmp_path / "b").refused()


def test_a_diverged_checkpoint_is_refused_but_a_mask_is_not(tmp_path, out):
    torch.save({"net.mask": torch.tensor([0, -torch.inf])}, tmp_path / "mask.pt")
    torch.save({"weight": torch.tensor([0, torch.nan])}, tmp_path / "nan.pt")
    with pytest.raises(SurefootError, match="holds NaN"):
        surefoot.import_checkpoint(tmp_path / "nan.pt", out)
    assert not out.exists()
    surefoot.import_checkpoint(tmp_path / "mask.pt", out)
    model = nn.Module()
    model.register_buffer("mask", torch.zeros(2))
    with surefoot.Run(out, {"model": model}, progress=False) as run:
        list(run.steps(1))
    assert surefoot.load_weights(out)["mask"].tolist() == [0, -torch.inf]


@pytest.mark.parametrize("counted_from", [0, 1])
@pytest.mark.parametrize("names", [("state_dict",), ("model", "global_step")])
def test_a_file_that_only_looks_like_a_known_one_goes_by_its_count(
    tmp_path, out, names, counted_from
):
    old = ex.plain(ex.one_group, ex.decay, steps=ex.EPOCH_STEPS + 2)
    fields = dict(zip(names, (old.model.state_dict(), old.step), strict=False))
    fields |= {"optimizer": old.optimizer.state_dict(), "scheduler": old.scheduler.state_dict()}
    torch.save({"epoch": 1 + counted_from, **fields}, tmp_path / "checkpoint.pth")
    surefoot.import_checkpoint(tmp_path / "checkpoint.pth", out)
    ex.advance(old, 2)
    new = ex.plain(ex.one_group, ex.decay, seed=1)
    ex.under_run(out, new, old.step)
    ex.assert_same(new.model, old.model)


@pytest.mark.parametrize("epoch", [1, 2])
def test_a_scheduler_that_counts_epochs_places_an_optimizer_with_no_count(tmp_path, out, epoch):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    state = {"optimizer": optimizer, "scheduler": lr_scheduler.StepLR(optimizer, 30)}
    fields = {name: each.state_dict() for name, each in state.items()}
    fields["scheduler"]["last_epoch"] = 2
    torch.save({"epoch": epoch, "state_dict": model.state_dict(), **fields}, tmp_path / "old.pth")
    surefoot.import_checkpoint(tmp_path / "old.pth", out)
    with surefoot.Run(out, {"model": model, **state}, progress=False) as run:
        epochs = [run.epoch for _ in run.batches(torch.ones(5, 1), batch_size=1, epochs=3)]
    assert epochs == [2] * 5
