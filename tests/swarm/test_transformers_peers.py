"""A transformers script as a peer."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support.swarms import distance
from support.transformers_job import forget_deepspeed

from surefoot.integrations.transformers import Trainer

pytestmark = pytest.mark.xdist_group("swarm")


def script(output, steps, *, rows=32, strategy=None, **options):
    forget_deepspeed()
    torch.manual_seed(0)
    sizes = {"vocab_size": 11, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=2))
    tokens = (torch.randint(11, (rows, 1)) + torch.arange(6)) % 11
    masked = torch.arange(6) < torch.randint(5, (rows, 1))  # so that batches differ in weight
    data = [
        {"input_ids": ids, "labels": ids.masked_fill(mask, -100)}
        for ids, mask in zip(tokens, masked, strict=True)
    ]
    args = transformers.TrainingArguments(
        output,
        max_steps=steps,
        **{"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2},
        **{"learning_rate": 0.02, "warmup_steps": 2, "adam_epsilon": 1e-4, "max_grad_norm": 0.3},
        **{"use_cpu": True, "report_to": "none", "disable_tqdm": True, "logging_steps": 2},
        **options,
    )
    kind, own = (Trainer, {"strategy": strategy}) if strategy else (transformers.Trainer, {})
    trainer = kind(model, args, train_dataset=data, eval_dataset=data, **own)
    trainer.train()
    trainer.save_model()
    trainer.save_state()


def history(output):
    return json.loads((output / "trainer_state.json").read_text())["log_history"]


def test_a_swarm_of_one_trains_logs_and_evaluates_as_the_stock_trainer(peers, tmp_path):
    options = {"rows": 8, "eval_strategy": "epoch", "save_steps": 4}  # each step sees all rows
    outputs = {tmp_path / "stock": None, tmp_path / "swarm": "swarm"}
    for output, strategy in outputs.items():
        assert peers.fork(script, output, 6, strategy=strategy, **options).wait() == 0
    for name in ("model.safetensors", "checkpoint-4/model.safetensors"):
        torch.testing.assert_close(*(load_file(each / name) for each in outputs), atol=1e-4, rtol=0)
    for stock, ours in zip(*map(history, outputs), strict=True):
        for key in {"step", "loss", "eval_loss", "learning_rate", "grad_norm"} & stock.keys():
            assert ours[key] == pytest.approx(stock[key], rel=1e-3)


def test_one_of_two_peers_is_killed_and_returns(peers, tmp_path):
    def start(name, **swarm):
        strategy = {"name": "swarm", "min_peers": 2, "matchmaking": 2, **swarm}
        return peers.fork(script, tmp_path / name, 16, strategy=strategy, save_steps=3)

    first = start("a")
    address = peers.address("a/surefoot")
    second = start("b", peers=address)
    peers.until(lambda: peers.step("b/surefoot") >= 5)
    second.kill()
    assert (start("b", peers=address).wait(), first.wait()) == (0, 0)

    assert peers.events("b/surefoot", "resume")
    assert distance(tmp_path / "a" / "surefoot", tmp_path / "b" / "surefoot") < 1e-5
    torch.testing.assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in "ab"))
    mine, theirs = ([each for each in history(tmp_path / n) if "loss" in each] for n in "ab")
    assert mine[0]["loss"] != theirs[0]["loss"]  # each on samples of its own
    assert mine[-1]["loss"] < mine[0]["loss"] - 0.2
    assert (theirs[0]["step"], theirs[-1]["step"]) == (2, 16)
