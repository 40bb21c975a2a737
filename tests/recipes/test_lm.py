"""The lm recipe, through the command."""

import json
import math
import shutil
import signal

import numpy as np
import pytest
import torch
from support.command import start, surefoot
from support.processes import wait_until

from surefoot import load_weights, status
from surefoot.folder.folder import RunFolder
from surefoot.recipes.lm.data import IGNORED, Windows
from surefoot.recipes.lm.models import build_model
from surefoot.recipes.lm.settings import Settings
from surefoot.recipes.lm.tokens import Bytes, _chunks

TINY = ("width=16", "heads=2", "layers=1", "context=16", "valid_tokens=256", "sample_tokens=8")
TEXT = "the quick brown fox jumps over the lazy dog.\n" * 100


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    return tmp_path / "text.txt"


def train(out, *words):
    return surefoot("train", "lm", "--out", out, *TINY, *words)


def logged(out, key):
    return [line[key] for line in RunFolder(out).metrics.read() if key in line]


def wait_for_step(running, out, step):
    wait_until(lambda: running.poll() is not None or max(RunFolder(out).steps() or [0]) >= step)


def test_with_no_data_it_learns_pythons_documentation(tmp_path):
    out = train(tmp_path, "steps=60", "eval_every=10", "lr=0.01").ok().out
    losses = logged(tmp_path, "valid/loss")
    assert losses[-1] < 3.5 < losses[0]
    assert f"Validation loss after 60 steps: {losses[-1]:.3f}" in out and "Sample:" in out


def test_a_causal_model_continues_and_scores_new_text(text, tmp_path):
    run, prompts, rows = tmp_path / "run", tmp_path / "prompts.txt", tmp_path / "rows.jsonl"
    train(run, "--data", text, "steps=120", "lr=0.02").ok()
    prompts.write_text("the quick brown\n\nzzz qqq é\n")
    words = ("predict", run, "--data", prompts, "temperature=0", "tokens=10")
    known, strange = surefoot(*words).rows()
    assert known["continuation"] == " fox jumps"
    assert known["loss"] < 1 < strange["loss"] and strange["text"] == "zzz qqq é"
    assert surefoot(*words, "--out", rows).ok().out == ""
    assert [json.loads(line) for line in rows.read_text().splitlines()] == [known, strange]


def test_a_masked_model_fills_gaps(text, tmp_path):
    run, prompts = tmp_path / "run", tmp_path / "prompts.csv"
    words = ("objective=masked", "width=32", "steps=300", "lr=0.01", "mask_share=0.25")
    assert "Filled in:" in train(run, "--data", text, *words).ok().out
    prompts.write_text("id,text\n1,the quick b[MASK]own fox jum[MASK]s over the\n")
    (row,) = surefoot("predict", run, "--data", prompts).rows()
    assert row["filled"] == "the quick brown fox jumps over the"
    assert "[MASK]" in surefoot("predict", run, "--data", text).refused()


@pytest.mark.parametrize("objective", ["causal", "masked"])
def test_killed_and_run_again_it_ends_on_the_same_fingerprint(text, tmp_path, objective):
    words = ("--data", text, f"objective={objective}", "steps=80", "save_every=7", "dropout=0.1")
    straight = train(tmp_path / "a", *words).ok()
    running = start("train", "lm", "--out", tmp_path / "b", *TINY, *words)
    wait_for_step(running, tmp_path / "b", 14)
    assert running.kill() == -signal.SIGKILL and not status(tmp_path / "b")["finished"]
    # The stored settings and data path stand in for the ones left out.
    assert surefoot("train", "lm", "--out", tmp_path / "b", "workers=1").ok().out == straight.out
    assert status(tmp_path / "b")["fingerprint"] == status(tmp_path / "a")["fingerprint"]
    assert logged(tmp_path / "b", "loss") == logged(tmp_path / "a", "loss")


def test_a_signal_and_a_time_limit_save_and_say_so_in_the_status(tmp_path):
    running = start("train", "lm", "--out", tmp_path, *TINY, "steps=100000", "save_every=5")
    wait_for_step(running, tmp_path, 5)
    running.send(signal.SIGTERM)
    ended = running.end()
    assert (ended.status, ended.out) == (143, "") and "Traceback" not in ended.err
    assert train(tmp_path, "max_time=0.01s").status == 75
    train(tmp_path, f"steps={status(tmp_path)['step'] + 20}").ok()  # the limit is not reused


def test_a_resume_takes_moved_data_and_refuses_changed_data_or_settings(text, tmp_path):
    run = tmp_path / "run"
    train(run, "--data", text, "steps=3", "scheduler=none").ok()
    moved = shutil.move(text, tmp_path / "moved.txt")
    assert "text.txt does not exist" in train(run).refused()
    train(run, "--data", moved, "steps=5").ok()
    assert "lr was 0.003, and is now 0.1" in train(run, "lr=0.1").refused()
    assert "the lm recipe" in surefoot("train", "molecule", "--out", run).refused()
    moved.write_text(TEXT.replace("dog", "cat"))
    assert "data was" in train(run).refused()
    (run / "run.json").write_text("{")
    assert "data was" in train(run).refused()
    train(run, "--data", moved, "--fresh", "steps=2").ok()
    assert status(run)["step"] == 2 and status(run / "previous/run-1")["step"] == 5


def test_a_branch_keeps_the_settings_that_are_not_changed(text, tmp_path):
    train(tmp_path / "a", "--data", text, "steps=8", "save_every=4").ok()
    surefoot("branch", tmp_path / "a", "--step", 4, "--out", tmp_path / "b").ok()
    surefoot("train", "lm", "--out", tmp_path / "b", "lr=1e-4").ok()
    config = status(tmp_path / "b")["config"]
    assert config == status(tmp_path / "a")["config"] | {"lr": 1e-4}


def test_a_folder_gives_its_own_splits(tmp_path):
    (data := tmp_path / "data").mkdir()
    for name, content in {"train": TEXT, "valid": TEXT[:99], "test": "0123456789" * 9}.items():
        (data / f"{name}.txt").write_text(content, encoding="utf-16")
    out = train(tmp_path / "run", "--data", data, "epochs=2", "lr=0.02").ok().out
    test_loss = float(out.split("Test loss: ")[1].split()[0])
    assert status(tmp_path / "run")["metrics"]["valid/loss"] < 3 < math.log(257) < test_loss


def test_a_short_text_trains_and_a_tiny_one_is_refused(text, tmp_path):
    text.write_text("too short")
    assert "too short" in train(tmp_path / "run", "--data", text).refused()
    text.write_text("\x1b[2J[/bold] and only a few words")
    out = (
        train(tmp_path / "run", "--data", text, "steps=2", "context=64", "prompt=\x1b[/b]").ok().out
    )
    assert "[/b]" in out and "\x1b" not in out


def test_the_decoder_cannot_see_ahead_and_the_encoder_shares_its_layers():
    decoder, tokens = build_model(Settings()), torch.arange(12)[None]
    changed = torch.cat([tokens[:, :8], tokens[:, 8:] + 50], dim=1)
    assert torch.equal(decoder(tokens)[:, :8], decoder(changed)[:, :8])
    shallow = build_model(Settings(objective="masked", layers=1, context=16))
    deep = build_model(Settings(objective="masked", layers=6, context=512))
    deep.load_state_dict(shallow.state_dict())
    assert not torch.equal(deep(tokens)[:, :8], deep(changed)[:, :8])


def test_masks_follow_berts_shares_and_are_fixed_for_validation():
    tokens = np.random.default_rng(0).integers(256, size=100_000)
    settings = Settings(objective="masked", context=100)
    valid = Windows(tokens, Bytes(), settings, training=False)
    inputs, targets = map(torch.cat, zip(*valid, strict=True))
    chosen = targets != IGNORED
    assert chosen.sum() == 15_000
    assert torch.equal(torch.where(chosen, targets, inputs), torch.from_numpy(tokens))
    assert (inputs[chosen] == Bytes.mask).float().mean() == pytest.approx(0.8, abs=0.015)
    assert (inputs == targets)[chosen].float().mean() == pytest.approx(0.1, abs=0.015)
    assert torch.equal(valid[0][0], inputs[:100])
    training = Windows(tokens, Bytes(), settings, training=True)
    assert not torch.equal(training[0][1], training[0][1])


def test_long_text_is_tokenised_in_chunks_that_lose_nothing():
    text = TEXT * 60 + "x" * 250_000 + "\nend"
    chunks = list(_chunks(text))
    assert "".join(chunks) == text and max(map(len, chunks)) <= 100_000
    assert chunks[0].endswith("\n")


def pretrained(folder, objective):
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", *sorted(set(TEXT[:43].split()))]
    transformers.BertTokenizer({word: at for at, word in enumerate(words)}).save_pretrained(folder)
    sizes = {"vocab_size": len(words), "hidden_size": 16, "max_position_embeddings": 16}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    if objective == "causal":
        config = transformers.GPT2Config(**sizes, bos_token_id=2, eos_token_id=3)
        model = transformers.GPT2LMHeadModel(config)
    else:
        model = transformers.BertForMaskedLM(transformers.BertConfig(**sizes, intermediate_size=16))
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(("objective", "other"), [("causal", "masked"), ("masked", "causal")])
def test_a_hugging_face_model_is_fine_tuned(text, tmp_path, objective, other):
    base, run = pretrained(tmp_path / "base", objective), tmp_path / "run"
    words = ("train", "lm", "--out", run, "--data", text, f"model={tmp_path / 'base'}", "steps=3")
    assert f"objective={objective}" in surefoot(*words, f"objective={other}").refused()
    assert "context=16" in surefoot(*words, f"objective={objective}").refused()
    surefoot(*words, f"objective={objective}", "context=16", "sample_tokens=20").ok()

    assert status(run)["config"]["lr"] == 5e-5
    weights = load_weights(run)
    moved = max((weights[key] - value).abs().max() for key, value in base.state_dict().items())
    assert 0 < moved < 1e-3
    text.write_text("the quick [MASK] fox\n")
    (row,) = surefoot("predict", run, "--data", text, "tokens=3").rows()
    assert row["loss"] > 0 if objective == "causal" else row["filled"].startswith("the quick")


def test_an_unknown_model_is_refused(tmp_path):
    assert (
        "Cannot load model="
        in surefoot("train", "lm", "--out", tmp_path / "run", f"model={tmp_path}").refused()
    )
