"""State that bitsandbytes, torchao and torchmetrics keep in their own ways."""

import pytest
import torch
from support.training import Crash, outcome
from torch import nn

import surefoot

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def train(folder, build, optimizer=torch.optim.AdamW, *, seed=0, crash_at=None, **options):
    torch.manual_seed(seed)
    model = build()
    optimizer = optimizer([each for each in model.parameters() if each.requires_grad], lr=0.01)
    state = {"model": model, "optimizer": optimizer}
    with surefoot.Run(folder, state, seed=0, save_every=2, progress=False, **options) as run:
        for step in run.steps(5):
            if step == crash_at:
                raise Crash
            loss = (model(torch.randn(4, 64)) - 1).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            run.log(loss=loss)


def assert_resumes(tmp_path, *arguments, second_seed=1, **options):
    """The second start builds other weights, so whatever is not restored shows in the losses."""
    train(tmp_path / "straight", *arguments, **options)
    with pytest.raises(Crash):
        train(tmp_path / "crashed", *arguments, crash_at=3, **options)
    train(tmp_path / "crashed", *arguments, seed=second_seed, **options)
    assert outcome(tmp_path / "crashed") == outcome(tmp_path / "straight")


def on_top_of(layer):
    return nn.Sequential(nn.Linear(64, 64), layer.requires_grad_(False), nn.Linear(64, 64))


@pytest.mark.parametrize("kind", ["nf4", "nf4 by reference", "fp4", "int8"])
def test_a_base_that_bitsandbytes_has_quantised(tmp_path, kind):
    layers = pytest.importorskip("bitsandbytes").nn

    def build():
        if kind == "int8":
            return on_top_of(layers.Linear8bitLt(64, 64, has_fp16_weights=False).to("cpu"))
        settings = dict(quant_type=kind[:3], compress_statistics=kind != "fp4")
        return on_top_of(layers.Linear4bit(64, 64, **settings).to("cpu"))

    options = dict(frozen="reference", second_seed=0) if "reference" in kind else {}
    assert_resumes(tmp_path, build, **options)


def test_an_8_bit_optimizer_of_bitsandbytes(tmp_path):
    optimizer = pytest.importorskip("bitsandbytes").optim.AdamW8bit
    assert_resumes(tmp_path, lambda: nn.Linear(64, 64), optimizer)


@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
def test_a_low_bit_optimizer_of_torchao(tmp_path, name):
    optimizer = getattr(pytest.importorskip("torchao.optim"), name)
    with torch.compiler.set_stance("force_eager"):  # it compiles its step, which takes a minute
        assert_resumes(tmp_path, lambda: nn.Linear(64, 64), optimizer)
    assert "optimizer/state/weight/exp_avg/codes" in outcome(tmp_path / "crashed")["tensors"]


@pytest.mark.parametrize(
    "name", ["Int8WeightOnly", "Float8WeightOnly", "Int8DynamicActivationInt8Weight"]
)
def test_weights_that_torchao_has_quantised(tmp_path, name):
    quantization = pytest.importorskip("torchao.quantization")

    def build():
        base = nn.Sequential(nn.Linear(64, 64)).requires_grad_(False)
        quantization.quantize_(base, getattr(quantization, f"{name}Config")())
        return base.append(nn.Linear(64, 64))

    assert_resumes(tmp_path, build)
    assert {"0.weight.qdata", "0.weight.scale"} < surefoot.load_weights(tmp_path / "crashed").keys()


def test_weights_that_torchao_trains_in_8_bits(tmp_path):
    training = pytest.importorskip("torchao.prototype.quantized_training")
    from torchao.optim import _AdamW
    from torchao.quantization import quantize_

    def build():
        model = nn.Sequential(nn.Linear(64, 64))
        quantize_(model, training.int8_weight_only_quantized_training())
        return model

    with torch.compiler.set_stance("force_eager"):
        assert_resumes(tmp_path, build, _AdamW)


def test_a_subclass_whose_settings_cannot_be_stored_is_refused_outside_a_module(tmp_path):
    quantization = pytest.importorskip("torchao.quantization")
    model = nn.Sequential(nn.Linear(64, 64))
    quantization.quantize_(model, quantization.Float8WeightOnlyConfig())
    refused = pytest.raises(surefoot.SurefootError, match=r"'s/w' is a Float8Tensor.*of a module")
    with refused, surefoot.Run(tmp_path, {"s": {"w": model[0].weight}}):
        pass


def test_torchmetrics_objects_go_on_counting_wherever_they_are(tmp_path):
    library = pytest.importorskip("torchmetrics")
    kinds = library.classification

    def build():
        model = nn.Linear(1, 1)
        model.accuracy = kinds.BinaryAccuracy()
        grouped = library.MetricCollection([kinds.BinaryPrecision(), kinds.BinaryRecall()])
        others = [kinds.BinaryAUROC(), grouped, library.MinMaxMetric(kinds.BinaryAccuracy())]
        return {"model": model, "others": others, "top": library.MaxMetric()}

    def step(number, state):
        scores = torch.rand(16, generator=torch.Generator().manual_seed(number))
        state["top"].update(scores)
        results = [state["top"].compute()]
        for metric in (state["model"].accuracy, *state["others"]):
            metric.update(scores, (torch.arange(16) % 3 == 0).long())
            results.append(metric.compute())
        return results

    unbroken = build()
    wanted = [step(number, unbroken) for number in range(6)][-1]
    for steps in (4, 6):
        state = build()
        with surefoot.Run(tmp_path, state, seed=0, progress=False) as run:
            found = [step(number, state) for number in run.steps(steps)][-1]
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
    assert surefoot.load_weights(tmp_path).keys() == {"weight", "bias"}


@pytest.mark.lapse
def test_a_metric_that_the_loop_adds_is_missed_by_name(tmp_path):
    library = pytest.importorskip("torchmetrics")

    def start():
        metrics = nn.ModuleList()
        with surefoot.Run(tmp_path, {"metrics": metrics}, progress=False) as run:
            for _ in run.steps(1):
                metrics.append(library.MeanMetric())

    start()
    with pytest.raises(surefoot.SurefootError, match="the metric metrics/0 is missing"):
        start()
