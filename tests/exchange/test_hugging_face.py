"""Real transformers and PEFT models, out of a run folder and into one."""

import json
import os
import socket

import huggingface_hub.constants
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import exchange as ex
from torch import nn

import surefoot

TOKENS = torch.arange(24).view(4, 6) % 11
SIZES = {"vocab_size": 11, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}


def tied(seed=0):
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        **SIZES, num_attention_heads=2, tie_word_embeddings=True, attention_bias=True
    )
    return transformers.LlamaForCausalLM(config)


def renamed(seed=0):
    """Its experts are one tensor in memory, and many, under other names, in its files."""
    torch.manual_seed(seed)
    config = transformers.MixtralConfig(
        **SIZES, num_attention_heads=2, num_key_value_heads=2, num_local_experts=2
    )
    return transformers.MixtralForCausalLM(config)


def train(folder, model, steps=2, call=None, **options):
    def loss(model, batch):
        return (call or model)(input_ids=batch, labels=batch).loss

    options = {"optimizer": {"name": "AdamW", "lr": 0.01}, **options}
    ex.trainer(folder, model, loss, **options).fit(TOKENS, steps=steps, shuffle=False)
    return model.eval()


@pytest.mark.parametrize("build", [tied, renamed])
def test_from_pretrained_opens_the_export_and_import_reads_it_back(tmp_path, build):
    model = build()
    model.generation_config.max_new_tokens = 7
    train(tmp_path / "run", model)
    out = surefoot.export(tmp_path / "run", tmp_path / "model")
    opened, report = transformers.AutoModelForCausalLM.from_pretrained(
        out, output_loading_info=True
    )
    assert not any(report.values())
    assert opened.generation_config.max_new_tokens == 7
    ex.assert_same(opened, model)

    model.save_pretrained(tmp_path / "whole")
    keys = load_file(tmp_path / "whole/model.safetensors").keys()
    assert load_file(out / "model.safetensors").keys() == keys != model.state_dict().keys()
    model.save_pretrained(tmp_path / "shards", max_shard_size=1000)
    surefoot.import_checkpoint(tmp_path / "shards", tmp_path / "imported")
    ex.assert_same(surefoot.load_weights(tmp_path / "imported"), model)


def test_a_config_never_gets_to_offer_its_own_code(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr("builtins.input", lambda question: asked.append(question) or "no")
    sizes = {**SIZES, "num_attention_heads": 2}
    # transformers has no causal ViT, so it would turn to the config's class.
    decoder = {**sizes, "model_type": "vit", "auto_map": {"AutoModelForCausalLM": "own.Model"}}
    config = {"encoder": {**sizes, "model_type": "bert"}, "decoder": decoder}
    config["architectures"] = ["EncoderDecoderModel"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(ex.Net().state_dict(), tmp_path / "model.safetensors")
    assert not surefoot.load_matching(ex.Net(), tmp_path).missing
    assert not asked


def test_a_backbone_inside_another_module(tmp_path):
    model = nn.ModuleDict({"text": tied(), "head": nn.Linear(8, 2)})
    train(tmp_path / "run", model, call=model["text"])
    out = surefoot.export(tmp_path / "run", tmp_path / "model")
    ex.assert_same(transformers.AutoModelForCausalLM.from_pretrained(out), model["text"])
    assert load_file(out / "other_weights.safetensors").keys() == {"head.weight", "head.bias"}

    backbone = nn.ModuleDict({"body": tied(1).model})
    assert not surefoot.load_matching(backbone, out).missing
    ex.assert_same(backbone["body"], model["text"].model)


@pytest.mark.parametrize(
    "options",
    [{}, {"use_dora": True, "bias": "all"}, {"modules_to_save": ["norm"], "bias": "lora_only"}],
)
def test_peft_opens_the_adapter(tmp_path, options):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM", **options)
    model = train(tmp_path / "run", peft.get_peft_model(tied(), config), frozen="reference")
    out = surefoot.export(tmp_path / "run", tmp_path / "adapter")
    opened = peft.PeftModel.from_pretrained(tied(), out)
    assert torch.equal(opened(TOKENS).logits, model(TOKENS).logits)
    assert not torch.equal(opened(TOKENS).logits, tied()(TOKENS).logits)
    expected = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    assert load_file(out / "adapter_model.safetensors").keys() <= expected.keys()


def test_a_model_without_its_frozen_weights_is_not_passed_off_as_whole(tmp_path):
    model = tied()
    model.model.layers.requires_grad_(False)
    train(tmp_path / "run", model, frozen="reference")
    with pytest.raises(surefoot.SurefootError, match="from_pretrained needs"):
        surefoot.export(tmp_path / "run", tmp_path / "model")


@pytest.mark.parametrize("build", [tied, renamed])
def test_a_real_trainer_checkpoint_goes_on_as_that_trainer_does(tmp_path, build):
    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, data=None):
            return torch.utils.data.SequentialSampler(data)

    arguments = transformers.TrainingArguments(
        tmp_path / "old", max_steps=4, save_steps=2, learning_rate=0.01, weight_decay=0.1,
        adam_epsilon=1e-6, max_grad_norm=0, per_device_train_batch_size=4, use_cpu=True,
        report_to=[], disable_tqdm=True,
    )  # fmt: skip
    old = build()
    rows = [{"input_ids": row, "labels": row} for row in TOKENS]
    InOrder(old, arguments, train_dataset=rows).train()

    surefoot.import_checkpoint(tmp_path / "old/checkpoint-2", tmp_path / "run")
    adam = {"name": "AdamW", "lr": 0.01, "weight_decay": 0.1, "eps": 1e-6}
    new = train(tmp_path / "run", build(1), 4, optimizer=adam, scheduler={"name": "linear"})
    ex.assert_same(new, old, 1e-6)


def test_a_model_exported_over_adapters_leaves_none_of_them(tmp_path):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM")
    adapted = peft.get_peft_model(tied(), config)
    adapted.add_adapter("second", config)
    train(tmp_path / "adapted", adapted)
    train(tmp_path / "whole", tied())
    out = surefoot.export(tmp_path / "adapted", tmp_path / "out")
    assert (out / "second/adapter_config.json").exists()
    (out / "tokenizer.json").write_text("mine")
    surefoot.export(tmp_path / "whole", out, overwrite=True)
    clean = surefoot.export(tmp_path / "whole", tmp_path / "clean")
    assert {*os.listdir(out)} == {*os.listdir(clean), "tokenizer.json"}


@pytest.mark.parametrize(
    "config",
    [
        {"architectures": ["DetrModel"], "backbone": "some/name", "use_timm_backbone": False},
        {
            "architectures": ["LlavaModel"],
            "vision_config": {**SIZES, "num_attention_heads": 2},
            "text_config": {
                **SIZES,
                "num_attention_heads": 2,
                "quantization_config": {"quant_method": "eetq"},
            },
        },
    ],
    ids=["backbone", "quantized part"],
)
def test_importing_stays_offline(tmp_path, monkeypatch, config):
    def refuse(*address, **options):
        tried.append(address)
        raise RuntimeError("this test has no network")

    tried, model = [], ex.Net()
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    surefoot.import_checkpoint(tmp_path, tmp_path / "run")
    assert not tried and not huggingface_hub.constants.HF_HUB_OFFLINE
    ex.assert_same(surefoot.load_weights(tmp_path / "run"), model)


def test_a_wrapper_with_its_models_config_exports_that_model(tmp_path):
    class Embedder(nn.Sequential):
        config = property(lambda self: self[0].config)

        def save_pretrained(self, path):
            self[0].save_pretrained(path)

    inner = tied()
    train(tmp_path / "run", Embedder(inner), call=inner)
    out = surefoot.export(tmp_path / "run", tmp_path / "model")
    ex.assert_same(transformers.AutoModelForCausalLM.from_pretrained(out), inner)


@pytest.mark.parametrize(
    ("norm", "message"),
    [(nn.Sequential(nn.RMSNorm(8)), "lacks model.norm.weight"), (nn.PReLU(), r"is \[1\], and not")],
)
def test_a_model_that_its_config_no_longer_describes_is_refused(tmp_path, norm, message):
    model = tied()
    model.model.norm = norm
    train(tmp_path / "run", model)
    with pytest.raises(surefoot.SurefootError, match=message):
        surefoot.export(tmp_path / "run", tmp_path / "model")
    model.load_state_dict(load_file(surefoot.export(tmp_path / "run", tmp_path / "w.safetensors")))


def test_an_adapter_brings_the_weights_that_were_unfrozen_beside_it(tmp_path):
    model = peft.get_peft_model(tied(), peft.LoraConfig(r=2, target_modules=["q_proj"]))
    model.base_model.model.model.norm.requires_grad_(True)
    train(tmp_path / "run", model)
    out = surefoot.export(tmp_path / "run", tmp_path / "adapter")
    ex.assert_same(peft.PeftModel.from_pretrained(tied(), out), model)


def test_an_adapter_of_the_users_is_not_left_to_hide_the_export(tmp_path):
    adapted = peft.get_peft_model(tied(), peft.LoraConfig(r=2, target_modules=["q_proj"]))
    adapted.save_pretrained(tmp_path / "out")
    train(tmp_path / "run", tied())
    with pytest.raises(surefoot.SurefootError, match="would apply that adapter"):
        surefoot.export(tmp_path / "run", tmp_path / "out", overwrite=True)
    assert not (tmp_path / "out" / "config.json").exists()
