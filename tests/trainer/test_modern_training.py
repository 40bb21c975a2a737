"""Several optimizers, LAMB, averaged weights, more schedules, and several validation sets."""

import contextlib
import copy

import numpy as np
import pytest
import torch
from support.distributed import on_ranks
from support.modern import MUON, OPTIONS, NoRate, free, with_outputs
from support.training import (
    At,
    Augmented,
    Crash,
    lines,
    logged,
    outcome,
    seeded,
    trainer,
)
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torchmetrics import MeanAbsoluteError, MetricCollection, PearsonCorrCoef, SpearmanCorrCoef
from torchmetrics.classification import BinaryAccuracy, BinaryF1Score

import surefoot
from surefoot import Loss, Phase, SurefootError
from surefoot.group.group import ProcessGroup
from surefoot.trainer.lamb import LAMB

X = torch.randn(8, 4, generator=torch.Generator().manual_seed(1))


def mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))


def squares(model, x):
    return (model(x) - 1).square().mean()


def fitted(folder, steps=6, **options):
    job = trainer(folder, squares, seeded(mlp), **options)
    job.fit(X, X, steps=steps, shuffle=False)
    return job


def by_hand(model, *optimizers, after=bool):
    for _ in range(6):
        squares(model, X).backward()
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
        after()


def same(weights, model):
    torch.testing.assert_close(dict(weights), dict(model.state_dict()), rtol=0, atol=0)


def rates(folder):
    return [rate for _, rate in logged(folder, "lr")]


def test_lamb_is_algorithm_2_of_its_paper():
    chance = np.random.default_rng(0)
    for x in (chance.normal(size=(3, 4)), np.zeros(5)):
        weights = nn.Parameter(torch.tensor(x))
        optimizer = LAMB([weights], lr=0.1, weight_decay=0.2)
        m = v = 0
        for t in range(1, 8):
            g = chance.normal(size=x.shape)
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
            u = (m / (1 - 0.9**t)) / (np.sqrt(v / (1 - 0.999**t)) + 1e-6) + 0.2 * x
            x = x - 0.1 * (np.linalg.norm(x) / np.linalg.norm(u) or 1) * u
            weights.grad = torch.tensor(g)
            optimizer.step()
            np.testing.assert_allclose(weights.detach().numpy(), x, rtol=1e-10)


@pytest.mark.filterwarnings("error")
def test_a_list_of_optimizers_equals_a_loop_with_each(tmp_path):
    fitted(tmp_path, optimizer=MUON)
    model = seeded(mlp)
    spared = {"params": [model[0].bias, model[2].bias], "weight_decay": 0}
    adamw = torch.optim.AdamW([{"params": [model[2].weight]}, spared], lr=0.01, fused=True)
    by_hand(model, torch.optim.Muon([model[0].weight], lr=0.02), adamw)
    same(surefoot.load_weights(tmp_path), model)


def test_a_cycle_moves_the_rate_and_the_momentum_of_each_optimizer_of_a_list(tmp_path):
    cycle = {"name": "OneCycleLR", "max_lr": 0.1, "total_steps": 6}
    two = [{"name": "AdamW", "parameters": "0.*"}, "AdamW"]
    fitted(tmp_path / "two", optimizer=two, scheduler=cycle)
    one = fitted(tmp_path / "one", optimizer="AdamW", scheduler=cycle)
    same(surefoot.load_weights(tmp_path / "two"), one.model)


def test_the_moving_average_is_torchs_and_is_what_is_scored_and_exported(tmp_path):
    job = fitted(tmp_path / "run", optimizer={"name": "SGD", "lr": 0.1}, ema=0.8, eval_every=2)
    model = seeded(mlp)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.8))
    sgd = torch.optim.SGD(model.parameters(), lr=0.1)
    by_hand(model, sgd, after=lambda: average.update_parameters(model))
    surefoot.export(tmp_path / "run", tmp_path / "out.pt")
    for weights in (torch.load(tmp_path / "out.pt"), job.model.state_dict()):
        same(weights, average.module)
    score = logged(tmp_path / "run", "valid/loss")[-1][1]
    assert score == squares(average.module, X).item() == job.evaluate(X, which="last")["loss"]


def test_a_schedule_free_optimizer_is_scored_and_saved_in_its_evaluation_mode(tmp_path):
    job = fitted(tmp_path, optimizer=free, eval_every=2, save_every=1)
    model = seeded(mlp)
    optimizer = free(model.parameters())
    optimizer.train()
    by_hand(model, optimizer)
    optimizer.eval()
    same(surefoot.load_weights(tmp_path), model)
    same(job.model.state_dict(), model)
    assert logged(tmp_path, "valid/loss")[-1][1] == squares(model, X).item()


def test_an_optimizer_needs_no_rate(tmp_path):
    fitted(tmp_path, optimizer=NoRate)
    assert not rates(tmp_path) and logged(tmp_path)[-1][1] < logged(tmp_path)[0][1]


def test_noam_is_equation_3_of_attention_is_all_you_need(tmp_path):
    peak = {"name": "SGD", "lr": (512 * 4) ** -0.5}
    fitted(tmp_path, 12, optimizer=peak, scheduler={"name": "noam", "warmup": 4})
    published = [512**-0.5 * min(step**-0.5, step * 4**-1.5) for step in range(1, 13)]
    assert rates(tmp_path) == pytest.approx(published)


def test_wsd_warms_up_stays_and_decays_as_transformers_has_it(tmp_path):
    from transformers.optimization import get_wsd_schedule

    fitted(tmp_path, 20, scheduler={"name": "wsd", "warmup": 4, "decay": "25%", "floor": 0.1})
    optimizer = torch.optim.SGD(mlp().parameters())
    theirs = get_wsd_schedule(optimizer, 4, 5, 20, decay_type="linear", min_lr_ratio=0.1)
    factors = [0.25, 0.5, 0.75, 1, *map(theirs.lr_lambdas[0], range(4, 20))]
    assert rates(tmp_path) == pytest.approx([0.01 * factor for factor in factors])


def test_a_scheduler_steps_with_the_epochs_that_its_phase_has_a_part_in(tmp_path):
    halving = {"name": "ExponentialLR", "gamma": 0.5, "interval": "epoch"}
    phases = [Phase("first", when=lambda info: info.epoch < 2), Phase("second")]
    trainer(tmp_path, scheduler=halving, phases=phases).fit(Augmented(16), epochs=4)
    assert rates(tmp_path) == [0.01, 0.01, 0.005, 0.005] * 2


def test_several_validation_sets_and_collections_score_as_each_does_alone(tmp_path):
    sets = {"small": Augmented(8), "large": Augmented(20)}
    both = MetricCollection({"accuracy": BinaryAccuracy(), "f1": BinaryF1Score()})
    job = trainer(tmp_path / "a", with_outputs, metrics={"all": both}, best="max:large/all/f1")
    job.fit(Augmented(), sets)
    alone = trainer(tmp_path / "b", with_outputs, job.model, metrics=copy.deepcopy(both))
    last = lines(tmp_path / "a")[-1]
    for name, data in sets.items():
        scores = alone.evaluate(data)
        assert last[f"valid/{name}/loss"] == scores["loss"]
        assert last[f"valid/{name}/all/f1"] == scores["f1"]
        assert last[f"valid/{name}/all/accuracy"] == scores["accuracy"]
    assert surefoot.status(tmp_path / "a")["best"]["scores"] == [[6, last["valid/large/all/f1"]]]

    trainer(tmp_path / "c", best="min:loss").fit(Augmented(), sets)
    assert surefoot.status(tmp_path / "c")["best"]["scores"] == [[6, last["valid/small/loss"]]]


def test_sharded_runs_match_one_process(tmp_path):
    cases = {"lamb": OPTIONS["lamb"], "free": {"optimizer": free}}

    def work(rank):
        for name, options in cases.items():
            fitted(tmp_path / f"{name}-2", 3, strategy="fsdp", **options)
            fitted(tmp_path / f"{name}-2", strategy="fsdp", **options)

    on_ranks(2, tmp_path / "ranks", work)
    for name, options in cases.items():
        fitted(tmp_path / name, **options)
        weights = [surefoot.load_weights(tmp_path / each) for each in (name, f"{name}-2")]
        torch.testing.assert_close(*weights)
        scores = [dict(logged(tmp_path / each, "valid/loss")) for each in (name, f"{name}-2")]
        assert scores[0] == pytest.approx(scores[1], rel=1e-5)


def test_processes_exchange_metrics_states_and_not_their_outputs(tmp_path):
    def loss(model, x):
        predicted = model(x)[:, 0]
        return Loss(predicted.square().mean(), outputs=(predicted, x[:, 0]))

    def fit(name, *more, **options):
        metrics = MetricCollection([MeanAbsoluteError(), SpearmanCorrCoef(), *more])
        job = trainer(tmp_path / name, loss, mlp, metrics=metrics, eval_every=6, **options)
        with contextlib.suppress(Crash):
            job.fit(torch.cat([X, X[:1] + 1]), X[:5], steps=6)  # one batch leaves a process idle

    def work(rank):
        sent, gather = [], ProcessGroup.gather
        ProcessGroup.gather = lambda group, value: sent.append(value) or gather(group, value)
        counts = []
        # Only tensors count: the first save may end, and exchange its reports, in any step.
        count = [
            At(step, lambda job: counts.append(sum("tensor(" in repr(value) for value in sent)))
            for step in (3, 5)
        ]
        fit("two", callbacks=count)
        for name in ("broken", "moved"):
            fit(name, save_every=1, callbacks=[At(4)])
        fit("broken")
        fit("ordered", PearsonCorrCoef(), callbacks=count)
        return counts[1] - counts[0], counts[3] - counts[2]

    # Pearson's states cannot be merged, so its outputs do travel, from each process that has any.
    assert on_ranks(2, tmp_path / "ranks", work) == [[0, 2], [0, 1]]
    fit("one", PearsonCorrCoef())
    fit("moved")
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "two")
    wanted = lines(tmp_path / "one")[-1]
    assert lines(tmp_path / "ordered")[-1] == pytest.approx(wanted, rel=1e-4)
    wanted = {key: value for key, value in wanted.items() if "Pearson" not in key}
    for name in ("two", "moved"):
        assert lines(tmp_path / name)[-1] == pytest.approx(wanted, rel=1e-4)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"optimizer": MUON[:1]}, "No optimizer of the list takes 0.bias, 2.weight"),
        ({"optimizer": [{"name": "SGD", "parameters": "head.*"}]}, "nothing to train.*0.weight"),
        ({"optimizer": [{"name": "SGD", "parameters": 3}]}, "patterns of names"),
        ({"optimizer": [{"name": "SGD", "parameters": ["*", "blokcs.*"]}]}, "matches 'blokcs"),
        ({"optimizer": {"name": torch.optim.SGD, "lr": 0.5}}, "takes no options, such as 'lr'"),
        ({"optimizer": "Muon"}, r'such as 0.bias.*\["Muon", "AdamW"\]'),
        ({"optimizer": NoRate, "scheduler": "cosine"}, "no learning rate"),
        ({"optimizer": free, "ema": 0.9}, "Leave out ema"),
        ({"ema": 1}, "below 1"),
        ({"scheduler": {"name": "cosine", "interval": "epoch"}}, "takes no"),
        ({"scheduler": {"name": "wsd", "decay": "soon"}}, "decay is a number of steps"),
        ({"metrics": {"f1": "f1"}}, "torchmetrics objects"),
    ],
)
def test_mistakes_are_named(tmp_path, options, said):
    with pytest.raises(SurefootError, match=said):
        fitted(tmp_path, **options)
