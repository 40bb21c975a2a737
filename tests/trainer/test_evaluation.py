"""Evaluation, metrics, the best checkpoint, early stopping, callbacks and prediction."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from support.training import At, Augmented, Crash, kept, logged, outcome, trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassAccuracy, MulticlassAUROC

import surefoot
from surefoot import Loss, SurefootError

FIXED = TensorDataset(Augmented(13).x, Augmented(13).y)


def with_outputs(model, batch):
    logits = model(batch[0])
    return Loss(F.cross_entropy(logits, batch[1]), outputs=(logits, batch[1]))


def measures():
    return {"accuracy": MulticlassAccuracy(2, average="micro"), "auroc": MulticlassAUROC(2)}


@pytest.mark.parametrize("eval_batch_size", [1, 5, 64])
def test_evaluation_counts_each_sample_once(tmp_path, eval_batch_size):
    job = trainer(tmp_path, with_outputs, metrics=measures(), eval_batch_size=eval_batch_size)
    result = job.fit(Augmented(), FIXED, epochs=1)
    assert job.model.training
    logits, y = job.model.eval()(FIXED.tensors[0]), FIXED.tensors[1]
    expected = {name: metric(logits, y).item() for name, metric in measures().items()}
    expected["loss"] = F.cross_entropy(logits, y).item()
    assert job.evaluate(FIXED) == pytest.approx(expected, abs=1e-6)
    assert job.evaluate(DataLoader(FIXED, 4, shuffle=True)) == pytest.approx(expected, abs=1e-6)
    assert {key: result.metrics[f"valid/{key}"] for key in expected} == job.evaluate(FIXED)


def test_evaluation_never_disturbs_training(tmp_path):
    trainer(tmp_path / "a").fit(Augmented(), steps=9)
    trainer(tmp_path / "b", eval_every=2).fit(Augmented(), Augmented(9), steps=9)
    assert outcome(tmp_path / "a")["tensors"] == outcome(tmp_path / "b")["tensors"]
    assert [step for step, _ in logged(tmp_path / "b", "valid/loss")] == [2, 4, 6, 8, 9]


def test_training_metrics_cover_one_epoch_and_survive_a_crash(tmp_path):
    right = []

    def loss_fn(model, batch, info):
        loss = with_outputs(model, batch)
        right.extend((loss.outputs[0].argmax(1) == batch[1]).tolist() if info.training else ())
        return loss

    def fit(folder, *callbacks):
        job = trainer(folder, loss_fn, metrics=measures(), save_every=2, callbacks=callbacks)
        with contextlib.suppress(Crash):
            job.fit(Augmented(), FIXED, epochs=2)

    fit(tmp_path / "a")
    assert logged(tmp_path / "a", "train/accuracy") == [
        (6, pytest.approx(sum(right[:44]) / 44)),
        (12, pytest.approx(sum(right[44:]) / 44)),
    ]
    fit(tmp_path / "b", At(11))
    fit(tmp_path / "b")
    assert outcome(tmp_path / "b") == outcome(tmp_path / "a")


SCORES = [3.0, 1.0, 2.0, 0.5, 0.7, 0.5, 0.9, 0.1, 0.1, 0.1]


def scripted(folder, **options):
    """Validation gives the scores above, one for each step."""

    def loss_fn(model, batch, info):
        score = None if info.training else SCORES[info.step - 1]
        return Loss(model(batch[0]).square().mean(), stats={"score": score})

    return trainer(folder, loss_fn, **{"best": "min:score", "eval_every": 1, **options})


def test_patience_stops_at_the_same_step_whenever_the_crashes_come(tmp_path):
    assert scripted(tmp_path / "a", patience=3).fit(Augmented(), FIXED, steps=10).step == 7
    for step in range(1, 8):  # each between an evaluation and its save
        with pytest.raises(Crash):
            job = scripted(tmp_path / "b", patience=3, save_every=1, callbacks=[At(step)])
            job.fit(Augmented(), FIXED, steps=10)
    for _ in range(2):
        result = scripted(tmp_path / "b", patience=3).fit(Augmented(), FIXED, steps=10)
        assert (result.step, result.metrics["valid/score"]) == (7, pytest.approx(0.9))
    assert outcome(tmp_path / "b") == outcome(tmp_path / "a")
    assert surefoot.status(tmp_path / "b")["best"]["scores"] == [[4, 0.5]]


def test_the_best_outlive_keep_and_can_be_evaluated(tmp_path):
    job = scripted(tmp_path, best="max:score", keep=1, keep_best=2)
    job.fit(Augmented(), FIXED, steps=6)
    assert kept(tmp_path) == [1, 3, 6]
    last = surefoot.load_weights(tmp_path)
    at_best = job.evaluate(FIXED, which="best")["loss"]
    assert at_best == dict(logged(tmp_path, "valid/loss"))[1] != job.evaluate(FIXED)["loss"]
    torch.testing.assert_close(job.model.state_dict(), last, rtol=0, atol=0)

    scripted(tmp_path, best=None, keep=1).fit(Augmented(), FIXED, steps=8)
    assert kept(tmp_path) == [1, 3, 8]


def test_a_plateau_lowers_the_rate(tmp_path):
    scheduler = {"name": "plateau", "patience": 1, "factor": 0.5}
    with pytest.raises(Crash):
        job = scripted(tmp_path, scheduler=scheduler, save_every=1, callbacks=[At(6)])
        job.fit(Augmented(), FIXED, steps=8)
    scripted(tmp_path, scheduler=scheduler).fit(Augmented(), FIXED, steps=8)
    assert [rate for _, rate in logged(tmp_path, "lr")] == [0.01] * 6 + [0.005] * 2


def test_callbacks_keep_their_state_add_to_the_log_and_stop_the_run(tmp_path):
    class Counting(surefoot.Callback):
        def __init__(self):
            self.counts = {"steps": 0, "evaluations": 0}

        def after_step(self, trainer, values):
            self.counts["steps"] += 1
            values["twice"] = 2 * values["loss"]
            if self.counts["steps"] == 8:
                trainer.stop()

        def after_evaluation(self, trainer, values):
            self.counts["evaluations"] += "valid/loss" in values

        def state_dict(self):
            return self.counts

        def load_state_dict(self, state):
            self.counts = state

    with pytest.raises(Crash):
        trainer(tmp_path, save_every=3, callbacks=[Counting(), At(8)]).fit(
            Augmented(), FIXED, epochs=5
        )
    counting = Counting()
    result = trainer(tmp_path, callbacks=[counting]).fit(Augmented(), FIXED, epochs=5)
    assert (result.step, counting.counts) == (8, {"steps": 8, "evaluations": 2})
    assert logged(tmp_path, "twice") == [(step, 2 * loss) for step, loss in logged(tmp_path)]


def test_predictions_come_in_data_order_and_need_no_fit(tmp_path):
    job = surefoot.Trainer(tmp_path / "unused", nn.Linear(6, 2), eval_batch_size=4)
    torch.testing.assert_close(torch.stack(job.predict(FIXED)), job.model(FIXED.tensors[0]))
    rows = job.predict(FIXED, lambda model, batch: {"label": batch[1].tolist()}, workers=2)
    assert rows == [{"label": label} for label in FIXED.tensors[1].tolist()]
    assert not (tmp_path / "unused").exists()
    with pytest.raises(SurefootError, match="one row for each sample"):
        job.predict(FIXED, lambda model, batch: model(batch[0]).mean())


def test_a_best_that_evaluation_does_not_give_names_the_nearest(tmp_path):
    with pytest.raises(SurefootError, match="Did you mean 'score'"):
        scripted(tmp_path, best="max:scoer").fit(Augmented(), FIXED, steps=2)
