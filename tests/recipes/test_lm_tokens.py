"""The lm recipe on token folders, with transformers' architectures, other weights and LoRA."""

import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from support.command import start, surefoot
from support.corpora import documents, make_tokenizer, write_corpus, write_jsonl
from support.processes import wait_until

from surefoot import Tokens, export, load_weights, status
from surefoot.folder.folder import RunFolder
from surefoot.recipes.lm import corpora
from surefoot.recipes.lm.models import build_tokenizer
from surefoot.recipes.lm.settings import Settings

transformers = pytest.importorskip("transformers")

SMALL = ("context=16", "batch_size=4", "valid_tokens=64", "sample_tokens=2", "lr=0.01")
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "max_position_embeddings": 32}


def architecture(name):
    return (f"architecture={name}", *(f"architecture.{k}={v}" for k, v in SIZES.items()))


def train(out, *words):
    return surefoot("train", "lm", "--out", out, *SMALL, *words)


def train_with_a_kill(out, *words):
    running = start("train", "lm", "--out", out, *SMALL, *words, "save_every=2", "keep=99")
    wait_until(lambda: running.poll() is not None or max(RunFolder(out).steps() or [0]) >= 4)
    assert running.kill() == -signal.SIGKILL and not status(out)["finished"]
    return surefoot("train", "lm", "--out", out).ok()


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """A folder of two corpora, beside their tokenizer and their text."""
    root = tmp_path_factory.mktemp("lm")
    # Imported once here, and not in every fork.
    assert transformers.LlamaForCausalLM and transformers.BertForMaskedLM and transformers.pipeline
    assert transformers.AutoModelForCausalLM and transformers.AutoTokenizer
    make_tokenizer(root / "tokenizer")
    for name, texts in {"web": documents(300), "code": ["42 , 42 ."] * 200}.items():
        file, out = write_jsonl(root / f"{name}.jsonl", texts), root / "data" / name
        surefoot("tokenize", file, "--tokenizer", root / "tokenizer", "--out", out).ok()
    return root / "data"


@pytest.fixture(scope="module")
def llama(data):
    """A run of a Llama from scratch, with its export beside it as `base`."""
    train(data.parent / "llama", "--data", data, *architecture("llama"), "steps=20").ok()
    export(data.parent / "llama", data.parent / "base")
    return data.parent / "llama"


def predict(run, text, *words):
    (run.parent / "prompt.txt").write_text(text)
    return surefoot("predict", run, "--data", run.parent / "prompt.txt", *words).rows()[0]


def assert_pipeline_agrees(run, out):
    row = predict(run, "the quick", "temperature=0", "tokens=3")
    writer = transformers.pipeline("text-generation", str(out), device="cpu")
    ids = writer.tokenizer("the quick", return_tensors="pt").input_ids
    assert writer.model(ids, labels=ids).loss.item() == pytest.approx(row["loss"], abs=1e-5)
    [found] = writer("the quick", max_new_tokens=3, do_sample=False, return_full_text=False)
    assert found["generated_text"] == row["continuation"].partition("<end>")[0]


def test_a_mix_resumes_to_the_same_bits_and_predicts_without_its_data(data, tmp_path):
    copy = shutil.copytree(data, tmp_path / "data")
    words = ("--data", copy, "mix.web=0.7", "mix.code=0.3", "width=16", "layers=1", "steps=60")
    assert "tokens/s" in train(tmp_path / "a", *words).ok().err
    train_with_a_kill(tmp_path / "b", *words)
    assert status(tmp_path / "b")["fingerprint"] == status(tmp_path / "a")["fingerprint"]
    assert len({(tmp_path / run / "metrics.jsonl").read_text() for run in "ab"}) == 1
    assert "mix.web was 0.7" in train(tmp_path / "b", "mix.web=0.5").refused()
    (copy / "web/shard-00000.bin").write_bytes(b"")
    assert "shard-00000.bin is truncated" in train(tmp_path / "b", "steps=70").refused()
    shutil.rmtree(copy)
    assert predict(tmp_path / "b", "42 , 42 .")["loss"] < 4


def test_validation_is_the_end_of_each_corpus_and_is_never_trained_on(data):
    settings = Settings(context=8, valid_tokens=90, mix={"web": 0.7, "code": 0.3})
    found = corpora.find(data, settings.mix)
    loaded = corpora.load(found, build_tokenizer(settings, data.parent / "tokenizer"), settings)
    code, web = Tokens(data / "code", 9), Tokens(data / "web", 9)
    assert [len(part) for part in loaded.train.datasets] == [len(code) - 3, len(web) - 7]
    assert loaded.train.counts[0] / len(loaded.train) == pytest.approx(0.3, abs=0.01)
    inputs, targets = loaded.valid[9]
    assert torch.equal(inputs, web[-1][:-1]) and torch.equal(targets, web[-1][1:])


def test_token_folders_named_after_splits_are_those_splits(data, tmp_path):
    for split, name in {"train": "web", "valid": "code", "test": "web"}.items():
        shutil.copytree(data / name, tmp_path / "data" / split)
    words = ("--data", tmp_path / "data", "width=16", "layers=1", "steps=2", "eval_batch_size=99")
    assert "Test loss" in train(tmp_path / "run", *words).ok().out


@pytest.mark.parametrize(
    ("names", "mix", "wanted", "unused"),
    [
        ("web code valid", None, {"train": ["code", "web"], "valid": ["valid"]}, None),
        ("web code valid", {"web": 1}, {"train": ["web"], "valid": ["valid"]}, None),
        ("train/a train/b test", {"b": 1}, {"train": ["b"], "test": ["test"]}, None),
        ("a_train b_train dev", {"a_train": 1, "dev": 1}, {"train": ["a_train", "dev"]}, None),
        ("web pile_train", None, {"train": ["pile_train"]}, "'web'"),
    ],
)
def test_which_token_folders_are_trained_on(tmp_path, caplog, names, mix, wanted, unused):
    for name in names.split():
        write_corpus(tmp_path / name, [1, 2])
    found = corpora.find(tmp_path, mix)
    assert {split: list(folders) for split, folders in found.items()} == wanted
    assert unused in caplog.text if unused else not caplog.text


def test_a_llama_from_scratch_opens_in_a_pipeline(llama):
    assert_pipeline_agrees(llama, llama.parent / "base")


def test_a_masked_architecture_opens_in_a_pipeline(data, tmp_path):
    words = ("--data", data / "web", *architecture("bert"), "objective=masked", "steps=10")
    train(tmp_path / "run", *words).ok()
    filler = transformers.pipeline("fill-mask", str(export(tmp_path / "run", tmp_path / "out")))
    best = filler("the quick<mask> fox")[0]
    filled = predict(tmp_path / "run", "the quick[MASK] fox")["filled"]
    assert filled == f"the quick{best['token_str']} fox"


def test_lora_trains_only_its_updates_and_exports_them_merged(llama, data, tmp_path):
    pytest.importorskip("peft")
    base, run = llama.parent / "base", tmp_path / "run"
    train_with_a_kill(run, "--data", data / "code", f"model={base}", "lora.rank=2", "steps=40")
    before, weights = load_weights(llama), load_weights(run)
    key = "model.layers.0.self_attn.q_proj"
    frozen = weights[f"base_model.model.{key}.base_layer.weight"]
    a, b = (weights[f"base_model.model.{key}.lora_{each}.default.weight"] for each in "AB")
    assert torch.equal(frozen, before[f"{key}.weight"]) and b.any()

    assert_pipeline_agrees(run, export(run, tmp_path / "out"))
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict()
    torch.testing.assert_close(merged[f"{key}.weight"], frozen + 16 / 2 * b @ a)
    train(tmp_path / "on", "--data", data, f"init_from={run}", "steps=1").ok()
    torch.testing.assert_close(load_weights(tmp_path / "on", 0), merged)


def test_lora_on_tied_embeddings_exports_to_a_file(data, tmp_path):
    pytest.importorskip("peft")
    tied = (*architecture("llama"), "architecture.tie_word_embeddings=true")
    train(tmp_path / "first", "--data", data, *tied, "steps=1").ok()
    base, run = export(tmp_path / "first", tmp_path / "base"), tmp_path / "run"
    train(run, "--data", data, f"model={base}", "lora.rank=2", "steps=2").ok()
    merged = transformers.AutoModelForCausalLM.from_pretrained(export(run, tmp_path / "out"))
    in_file = load_file(export(run, tmp_path / "out.safetensors"))
    torch.testing.assert_close(in_file, merged.state_dict(), rtol=0, atol=0)


IN_LITTLE_MEMORY = """
import resource, psutil, pytest, surefoot
surefoot.export("run", "first")  # so that the imports do not count
limit = psutil.Process().memory_info().data + 24_000_000
resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
for name in ("out", "out.safetensors", "out.pt"):
    surefoot.export("run", name)
with pytest.raises(RuntimeError, match="allocate"):
    surefoot.load_weights("run")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on a process's own memory")
def test_an_export_works_where_the_weights_do_not_fit_in_memory(data, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 16}  # 67 MB
    model = (*architecture("llama"), *(f"architecture.{k}={v}" for k, v in sizes.items()))
    train(tmp_path / "run", "--data", data, *model, "steps=1").ok()
    env = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}  # what is freed is given back
    subprocess.run([sys.executable, "-c", IN_LITTLE_MEMORY], cwd=tmp_path, env=env, check=True)
    for exported in (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict(),
        load_file(tmp_path / "out.safetensors"),
        torch.load(tmp_path / "out.pt"),
    ):
        torch.testing.assert_close(exported, load_weights(tmp_path / "run"), rtol=0, atol=0)


def test_the_default_rate_follows_how_much_is_trained():
    rates = [
        Settings(**given).lr for given in ({}, {"model": "m"}, {"model": "m", "lora": {"rank": 2}})
    ]
    assert rates == [3e-3, 5e-5, 2e-4]


def test_init_from_brings_its_architecture_and_its_tokenizer(llama, data, tmp_path):
    source, run = shutil.copytree(llama, tmp_path / "source"), tmp_path / "run"
    words = ("--data", data.parent / "web.jsonl", f"init_from={source}", "scheduler=none")
    train(run, *words, "steps=1").ok()
    torch.testing.assert_close(load_weights(run, 0), load_weights(llama), rtol=0, atol=0)
    shutil.rmtree(source)
    train(run, "steps=2").ok()


def test_a_sharded_build_starts_from_the_pretrained_weights(llama, data, tmp_path):
    words = (f"model={llama.parent / 'base'}", "strategy=fsdp", "strategy.build=sharded")
    train(tmp_path, "--data", data, *words, "steps=1").ok()
    torch.testing.assert_close(load_weights(tmp_path, 0), load_weights(llama), rtol=0, atol=0)


def test_settings_that_do_not_fit_are_refused(data, tmp_path):
    other, llama = make_tokenizer(tmp_path / "other", size=280), architecture("llama")
    for words, message in [
        (("--data", data, f"tokenizer={other}"), "another tokenizer"),
        (("--data", data, "mix.wbe=1"), "Did you mean 'web'"),
        (("mix.web=1",), "mix needs --data"),
        (llama, "needs a tokenizer"),
        (("--data", data, *llama, "architecture.hiden_size=8"), "Did you mean 'hidden_size'"),
        (("--data", data, *llama, "architecture.hidden_size=15"), "Cannot build a llama"),
        (("--data", data, *llama, "architecture.vocab_size=9"), "room for 9 tokens"),
        (("--data", data, *llama, "objective=masked"), "objective=causal"),
        (("--data", data, *llama, "width=32"), "built-in model"),
        (("lora.rank=2",), "Give model="),
    ]:
        assert message in train(tmp_path / "run", *words).refused()
    assert not (tmp_path / "run").exists()
