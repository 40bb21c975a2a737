"""A branch keeps its parent's progress, and takes its own settings."""

import math

import pytest
import torch
from support import exchange as ex
from support.command import spawn
from support.command import surefoot as command
from support.processes import Child, die
from torch.optim import lr_scheduler
from torch.utils.data import Subset

import surefoot
from surefoot import SurefootError
from surefoot.folder.folder import RunFolder
from surefoot.folder.stages import write_stages

KEEP = {"save_every": 1, "keep": 30}
ADAM = {"name": "AdamW", "lr": 0.01, "weight_decay": 0.0, "fused": False}


def warm_cosine(optimizer, total=12):
    parts = [
        lr_scheduler.LinearLR(optimizer, 0.1, total_iters=2),
        lr_scheduler.CosineAnnealingLR(optimizer, total, eta_min=1e-4),
    ]
    return lr_scheduler.SequentialLR(optimizer, parts, [2])


SCHEDULES = {
    "none": None,
    "step": ex.decay,
    "sequence": warm_cosine,
    "longer": lambda optimizer: warm_cosine(optimizer, 30),
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step),
    "other lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step),
    "cycle": lambda o: lr_scheduler.OneCycleLR(o, o.param_groups[0]["lr"], total_steps=12),
}


@pytest.fixture
def parent(tmp_path):
    return tmp_path / "parent"


@pytest.fixture
def child(tmp_path):
    return tmp_path / "child"


@pytest.mark.parametrize("schedule", ["none", "sequence", "lambda", "cycle"])
def test_an_unchanged_branch_repeats_its_parent(parent, child, schedule):
    ex.under_run(parent, ex.plain(schedule=SCHEDULES[schedule]), 9, shuffle=True, seed=3, **KEEP)
    before = surefoot.status(parent)
    assert surefoot.branch(parent, child, step=3) == 3
    ex.under_run(child, ex.plain(schedule=SCHEDULES[schedule], seed=1), 9, shuffle=True)
    assert surefoot.status(child)["fingerprint"] == before["fingerprint"]
    assert surefoot.status(parent) == before


@pytest.mark.parametrize(
    ("old", "new", "settings"),
    [
        *((name, name, {"lr": 0.001}) for name in ("none", "step", "sequence", "lambda", "cycle")),
        ("step", "step", {"betas": (0.5, 0.9), "weight_decay": 0.3}),
        ("sequence", "longer", {}),
        ("lambda", "other lambda", {}),
        ("step", "sequence", {}),
        ("step", "none", {}),
    ],
)
def test_new_settings_take_effect_with_the_old_moments(parent, child, old, new, settings):
    def grouping(model):
        return ex.one_group(model, **settings)

    first = ex.plain(schedule=SCHEDULES[old])
    ex.under_run(parent, first, 4)
    surefoot.branch(parent, child)
    job = ex.plain(grouping, SCHEDULES[new], seed=1)
    ex.under_run(child, job, 8)

    expected = ex.plain(grouping, SCHEDULES[new], steps=4)
    expected.model.load_state_dict(first.model.state_dict())
    for ours, theirs in zip(expected.model.parameters(), first.model.parameters(), strict=True):
        expected.optimizer.state[ours] = first.optimizer.state[theirs]
    ex.advance(expected, 4)
    ex.assert_same(job.model, expected.model)
    with pytest.raises(SurefootError, match="other settings"):  # they are now the branch's own
        ex.under_run(child, ex.plain(lambda model: ex.one_group(model, lr=0.5)), 9)


def test_a_schedule_that_the_parent_lacked_begins_at_the_branch(parent, child):
    ex.under_run(parent, ex.plain(schedule=None), 4)
    surefoot.branch(parent, child)
    ex.under_run(child, ex.plain(schedule=lambda o: lr_scheduler.LinearLR(o, 1.0, 0.0, 2)), 6)
    assert ex.logged(child, "lr") == {5: 0.01, 6: 0.005}


def test_a_weight_decay_that_regroups_keeps_the_moments(parent, child):
    ex.trainer(parent, ex.Net(), optimizer=ADAM).fit(ex.DATA, steps=3, shuffle=False)
    surefoot.branch(parent, child)
    new = ex.trainer(child, optimizer={**ADAM, "weight_decay": 0.1})
    new.fit(ex.DATA, steps=5, shuffle=False)

    expected = ex.plain(ex.two_groups, None)
    for decay, steps in ((0.0, 3), (0.1, 2)):
        expected.optimizer.param_groups[0]["weight_decay"] = decay
        ex.advance(expected, steps)
    ex.assert_same(new.model, expected.model)


@pytest.mark.parametrize("optimizer", [{"name": "SGD", "momentum": 0.9}, {**ADAM, "amsgrad": True}])
def test_an_optimizer_that_keeps_other_state_starts_afresh(parent, child, optimizer, caplog):
    ex.trainer(parent, optimizer=ADAM).fit(ex.DATA, steps=2)
    surefoot.branch(parent, child)
    assert ex.trainer(child, optimizer=optimizer).fit(ex.DATA, steps=3).step == 3
    assert "optimizer starts afresh" in caplog.text


@pytest.mark.parametrize("old", [None, {"name": "linear"}, {"name": "StepLR", "step_size": 1}])
def test_a_named_schedule_spans_the_whole_branch(parent, child, old):
    ex.trainer(parent, optimizer=ADAM, scheduler=old).fit(ex.DATA, steps=4)
    surefoot.branch(parent, child)
    cosine = ex.trainer(child, optimizer={**ADAM, "lr": 0.002}, scheduler={"name": "cosine"})
    cosine.fit(ex.DATA, steps=8)
    expected = {step + 1: 0.001 * (1 + math.cos(math.pi * step / 8)) for step in range(4, 8)}
    assert ex.logged(child, "lr") == pytest.approx(expected)


def test_another_batch_size_finishes_the_epoch_and_the_schedule(parent, child):
    seen = []

    def loss(model, batch):
        seen.extend(batch[0][:, 0].tolist())
        return ex.loss_fn(model, batch)

    options = {"loss": loss, "optimizer": ADAM, "scheduler": {"name": "linear"}}
    ex.trainer(parent, batch_size=2, **options, **KEEP).fit(ex.DATA, epochs=2)
    whole, seen[:] = seen[:], []
    surefoot.branch(parent, child, step=7)

    class Halt(surefoot.Callback):
        def after_step(self, trainer, values):
            if trainer.step == 10:
                raise InterruptedError

    with pytest.raises(InterruptedError):
        ex.trainer(child, batch_size=5, callbacks=[Halt()], **options, **KEEP).fit(
            ex.DATA, epochs=2
        )
    del seen[-5:]
    assert ex.trainer(child, batch_size=5, **options).fit(ex.DATA, epochs=2).step == 13
    assert seen == whole[14:]
    assert ex.logged(child, "lr") == pytest.approx(
        {n + 1: 0.01 * (1 - n / 13) for n in range(7, 13)}
    )


def test_each_phases_schedule_ends_with_a_branch_of_another_batch_size(parent, child):
    def train(folder, batch_size):
        phases = [surefoot.Phase("a", when=lambda i: i.epoch_progress < 0.6), surefoot.Phase("b")]
        options = {"phases": phases, "optimizer": ADAM, "scheduler": {"name": "linear"}, **KEEP}
        ex.trainer(folder, batch_size=batch_size, **options).fit(ex.DATA, epochs=2)

    train(parent, 4)
    surefoot.branch(parent, child, step=5)
    train(child, 2)
    rates = ex.logged(child, "lr")  # a takes 3 + 6 steps, and b takes 2 + 4
    assert (rates[11], rates[15]) == pytest.approx((0.01 / 9, 0.01 / 6))


def test_another_seed_or_other_data_take_effect(parent, tmp_path):
    straight = ex.under_run(parent, ex.plain(), 10, shuffle=True, seed=0, **KEEP)
    for name in ("seed", "data"):
        surefoot.branch(parent, tmp_path / name, step=5 if name == "seed" else 7)
    reseeded = ex.under_run(tmp_path / "seed", ex.plain(), 10, shuffle=True, seed=1)
    assert not torch.equal(torch.cat(reseeded), torch.cat(straight[5:]))
    other = ex.under_run(tmp_path / "data", ex.plain(), 9, data=Subset(ex.DATA, range(8, 16)))
    assert torch.equal(torch.cat(other), ex.X[8:16])


@pytest.mark.parametrize("dies_in", [4, 6])
def test_a_kill_before_the_first_save_changes_nothing(parent, tmp_path, dies_in):
    def train(folder, dies_in=None):
        def loss(model, batch, info):
            return die() if info.step == dies_in else ex.loss_fn(model, batch)

        options = {"optimizer": {**ADAM, "lr": 0.001}, "scheduler": warm_cosine, "seed": 5}
        ex.trainer(folder, loss=loss, batch_size=3, **options).fit(ex.DATA, epochs=2)

    ex.trainer(parent, optimizer=ADAM, scheduler=ex.decay).fit(ex.DATA, steps=4)
    straight, killed = tmp_path / "straight", tmp_path / "killed"
    for folder in (straight, killed):
        surefoot.branch(parent, folder)
    assert Child(train, killed, dies_in).wait() == -9
    for folder in (straight, killed):
        train(folder)
    assert surefoot.status(killed)["fingerprint"] == surefoot.status(straight)["fingerprint"]
    assert ex.logged(killed, "lr") == ex.logged(straight, "lr")


@pytest.mark.parametrize("start", ["branch", "import"])
def test_a_rollback_to_the_first_checkpoint_applies_the_settings_once(parent, tmp_path, start):
    class Spoil(surefoot.Callback):
        armed = True

        def after_step(self, trainer, values):
            if trainer.step == 7 and self.armed:
                self.armed = False
                trainer.model.encoder.up.bias.data.fill_(torch.nan)

    ex.trainer(parent, optimizer=ADAM, scheduler=ex.decay).fit(ex.DATA, steps=4)
    old = ex.saprot(ex.plain(steps=4), tmp_path)
    folders = {tmp_path / "straight": [], tmp_path / "spoiled": [Spoil()]}
    for folder, callbacks in folders.items():
        surefoot.branch(parent, folder) if start == "branch" else surefoot.import_checkpoint(
            old, folder
        )
        options = {
            "optimizer": {**ADAM, "lr": 0.001},
            "scheduler": ex.decay,
            "callbacks": callbacks,
        }
        ex.trainer(folder, **options).fit(ex.DATA, steps=9)
    assert "rollback" in (tmp_path / "spoiled/events.jsonl").read_text()
    assert len({surefoot.status(folder)["fingerprint"] for folder in folders}) == 1


def test_best_scores_and_patience_start_anew(parent, child):
    def loss(model, batch, info):  # every evaluation is worse than the last
        return ex.loss_fn(model, batch) + (0 if info.training else info.step)

    options = {"loss": loss, "optimizer": ADAM, "eval_every": 1, "best": "min:loss", "patience": 2}
    assert ex.trainer(parent, **options).fit(ex.DATA, ex.DATA, steps=9).step == 3
    surefoot.branch(parent, child)
    assert surefoot.status(child)["best"] is None
    assert ex.trainer(child, **options).fit(ex.DATA, ex.DATA, steps=9).step == 6
    assert surefoot.status(child)["best"]["scores"][0][0] == 4


def test_objects_inside_containers_and_a_branch_of_a_branch(parent, child, tmp_path):
    def train(folder, lr, steps):
        job, counts = ex.plain(lambda model: ex.one_group(model, lr=lr)), {"seen": 0}
        nested = {"optimizers": [job.optimizer], "scheduler": job.scheduler, "counts": counts}
        with surefoot.Run(
            folder, {"model": job.model, "all": nested}, progress=False, **KEEP
        ) as run:
            for _ in run.steps(steps):
                ex.advance(job, 1)
                counts["seen"] += 1
        return job.optimizer.param_groups[0]["lr"], counts["seen"]

    train(parent, 0.1, 2)
    surefoot.branch(parent, child)
    assert train(child, 0.01, 4) == (pytest.approx(0.01 * 0.49), 4)
    for step in (2, 3):
        surefoot.branch(child, tmp_path / str(step), step=step)
        assert train(tmp_path / str(step), 0.01, 4) == (pytest.approx(0.01 * 0.49), 4)


def test_a_branch_with_nothing_left_says_so_and_can_go_on(parent, child, caplog):
    ex.under_run(parent, ex.plain(schedule=None), 2)
    surefoot.branch(parent, child)
    assert not ex.under_run(child, ex.plain(schedule=None), 2)
    assert "Nothing is left to train" in caplog.text
    ex.under_run(child, ex.plain(lambda model: ex.one_group(model, lr=0.5), None), 3)
    assert ex.logged(child, "lr") == {3: 0.5}


def test_a_branch_cut_short_never_trains_from_zero(parent, child, monkeypatch):
    ex.under_run(parent, ex.plain(), 2)
    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "copy_step", lambda *_: die())
        assert Child(surefoot.branch, parent, child).wait() == -9
    with pytest.raises(SurefootError, match="no sound checkpoint"):
        ex.under_run(child, ex.plain(), 3)
    surefoot.branch(parent, child)
    assert len(ex.under_run(child, ex.plain(), 3)) == 1


def test_the_command_refuses_what_would_lose_work(parent, child):
    ex.under_run(parent, ex.plain(), 2)
    assert "steps kept are 0, 2" in command("branch", parent, "--step", 1, "--out", child).refused()
    assert not child.exists()
    assert "already holds a run" in command("branch", parent, "--out", parent).refused()
    next((parent / "checkpoints/step-00000002").glob("*.safetensors")).write_bytes(b"cut")
    assert command("branch", parent, "--out", child).status == 1
    ended = spawn(
        "branch", parent, "--step", 0, "--out", child, env={"PYTHONPROFILEIMPORTTIME": "1"}
    )
    assert " torch\n" not in ended.ok().err


def test_a_recipes_branch_keeps_its_settings_as_defaults(parent, child, tmp_path):
    (tmp_path / "text.txt").write_text("the quick brown fox jumps over the lazy dog. " * 60)
    tiny = "width=8 heads=2 layers=1 context=8 valid_tokens=16 batch_size=2 scheduler=constant"
    words = [*tiny.split(), "steps=4", "save_every=2", "lr=0.01", "--data", tmp_path / "text.txt"]
    command("train", "lm", "--out", parent, *words).ok()
    assert "surefoot train lm" in command("branch", parent, "--step", 2, "--out", child).ok().out
    command("train", "lm", "--out", child, "lr=0.001").ok()
    assert ex.logged(child, "lr") == {3: 0.001, 4: 0.001}
    assert ex.logged(child, "loss")[3] == ex.logged(parent, "loss")[3]
    assert "lr" in command("train", "lm", "--out", child, "lr=0.01").refused()


def test_one_stage_of_several_is_branched(parent, child):
    write_stages(parent, ["weak", "strong", "last"], {"recipe": "weak-to-strong"})
    for name in ("weak", "strong"):
        ex.under_run(parent / name, ex.plain(), 3, **KEEP)
    surefoot.branch(parent, child, step=1)
    assert surefoot.status(child)["extra"] == {"recipe": "weak-to-strong"}
    assert ex.logged(child / "weak", "lr") == ex.logged(parent / "weak", "lr")
    assert [len(ex.under_run(child / name, ex.plain(), 3)) for name in ("weak", "strong")] == [0, 2]


def test_an_earlier_stage_is_copied_with_a_log_of_any_size(parent, child, monkeypatch):
    monkeypatch.setattr("surefoot.storage.store.MAX_BYTES", 50_000)
    write_stages(parent, ["weak", "strong"])
    for name in ("weak", "strong"):
        ex.under_run(parent / name, ex.plain(), 1)
    with open(parent / "weak/metrics.jsonl", "a") as log:
        log.write('{"step": 1}\n' * 5000)
    surefoot.branch(parent, child)
    assert (child / "weak/metrics.jsonl").read_text() == (parent / "weak/metrics.jsonl").read_text()
