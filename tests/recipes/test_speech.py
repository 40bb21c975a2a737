"""The speech recipe through its command, on tones that spell words."""

import json
import random

import jiwer
import numpy as np
import pytest
import scipy.signal  # noqa: F401  (imported once, for every fork)
import soundfile
import torch
from support.command import surefoot
from support.processes import die
from support.recipe_drill import drill
from transformers import Wav2Vec2Config, Wav2Vec2ForCTC, Wav2Vec2ForPreTraining

from surefoot import load_weights, status
from surefoot.recipes.speech import train as recipe
from surefoot.recipes.speech.conformer import Conformer
from surefoot.recipes.speech.settings import Settings

HERTZ = {"a": 400, "b": 1100, "天": 2400, " ": 0}
TINY = ("width=16", "layers=1", "heads=2", "mel_bins=12", "progress=false")
STEADY = ("dropout=0", "augment.time_masks=0", "augment.frequency_masks=0")
TRAIN = 22


def write_list(path, texts, rate=8000):
    rows = []
    for number, text in enumerate(texts):
        time = np.arange(rate // 12) / rate
        wave = np.concatenate([np.sin(2 * np.pi * HERTZ[each] * time) for each in f" {text} "])
        # The same hiss at any rate: over true silence, log-mel features magnify rounding.
        wave += 0.03 * (rate / 8000) ** 0.5 * np.random.default_rng(number).normal(size=len(wave))
        source = f"{path.stem}{number}.wav"
        soundfile.write(path.parent / source, 0.5 * wave, rate)
        rows.append({"key": f"{path.stem}{number}", "source": source, "target": text})
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("speech"), random.Random(0)
    words = ["ab", "ba", "a天", "天b", "ab天", "b天a", "天ba天"]
    write_list(folder / "train.jsonl", rng.choices(words, k=TRAIN))
    write_list(folder / "valid.jsonl", ["ab", "ba天", "天ab天a", "ab ba ab", "aab"])
    # One transcript is wrong, so that even a perfect model makes errors.
    valid = folder / "valid.jsonl"
    valid.write_text(valid.read_text().replace('"aab"', '"abba ba"'))
    write_list(folder / "test.jsonl", ["b天a", "ab天", "ba"], rate=22_050)
    return folder


def train(data, out, *words):
    size = () if any(str(word).startswith("model=") for word in words) else TINY
    return surefoot("train", "speech", "--data", data, "--out", out, *size, *words)


def logged(out, key):
    lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return {line["step"]: line[key] for line in lines if key in line}


def results(out):
    return json.loads((out / "results.json").read_text())


@pytest.fixture(scope="module")
def learned(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("learned")
    words = ("epochs=40", "eval_every=1000", "eval_batch_size=2", "lr=0.01", "batch_size=8")
    train(data, out, *words, *STEADY).ok()
    return out


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    train(data, out, *TestFaultsOfFunASR.WORDS).ok()
    return out


def test_it_learns_and_transcribes_audio_at_another_rate(data, learned):
    assert results(learned)["test"]["wer"] == 0
    rows = surefoot("predict", learned, "--data", data / "test.jsonl").rows()
    assert [row["key"] for row in rows] == ["test0", "test1", "test2"]
    assert [row["text"] for row in rows] == ["b天a", "ab天", "ba"]


def test_without_data_it_shows_a_list(tmp_path):
    assert '"source": "wav/a1.wav"' in surefoot("train", "speech", "--out", tmp_path).refused()


def test_padding_does_not_change_the_conformers_outputs():
    torch.manual_seed(0)
    model = Conformer(Settings(width=16, layers=2, heads=2), outputs=5).eval()
    short, long = torch.randn(13, 40), torch.randn(40, 40)
    both = torch.nn.utils.rnn.pad_sequence([short, long], batch_first=True)
    alone, frames = model(short[None], torch.tensor([13]))
    torch.testing.assert_close(model(both, torch.tensor([13, 40]))[0][:1, : frames[0]], alone)


def test_batches_fill_a_budget_of_audio(data, tmp_path, monkeypatch):
    def spy(model, batch):
        loss, stats, weight = model(**batch)
        padded_seconds = weight * (batch["speech"].shape[1] - 1) / 100
        return loss, {**stats, "recordings": weight, "seconds": padded_seconds}, weight

    monkeypatch.setattr(recipe, "loss_fn", spy)
    train(data, tmp_path, "epochs=1", "batch_seconds=2").ok()
    sizes = list(logged(tmp_path, "recordings").values())
    assert sum(sizes) == pytest.approx(TRAIN)
    assert len(set(sizes)) > 1
    assert 1.6 < max(logged(tmp_path, "seconds").values()) <= 2
    assert not logged(tmp_path, "wer")  # None while training


def test_recordings_that_ctc_cannot_use_are_counted(data, tmp_path):
    write_list(tmp_path / "all.jsonl", ["ab"] * 3 + ["ab" * 10] + ["ab"] * 2)
    lines = (tmp_path / "all.jsonl").read_text().splitlines()
    lines[1] = lines[1].replace('"ab"', f'"{"ab" * 30}"')
    (tmp_path / "train.jsonl").write_text("\n".join(lines))
    for split in ("valid", "test"):
        (tmp_path / f"{split}.jsonl").write_text(lines[1])
    said = " ".join(train(tmp_path, tmp_path / "run", "steps=1", "max_seconds=1").ok().err.split())
    listed = tmp_path / "train.jsonl"
    assert f"1 of 6 training recordings, too short for their transcripts: {listed}, line 2" in said
    assert f"1 of 6 training recordings, longer than max_seconds=1: {listed}, line 4" in said
    assert results(tmp_path / "run")["test"]["wer"] >= 1


class TestFaultsOfFunASR:
    """Three epochs of 22 recordings by 8: the last step of each is an incomplete group."""

    WORDS = (
        *("epochs=3", "batch_size=8", "save_every=epoch", "optimizer=SGD", "lr=0.05", *STEADY),
        *("scheduler=ExponentialLR", "scheduler.gamma=0.5", "eval_batch_size=2"),
    )

    def test_it_trains_the_epochs_asked_for_and_saves_each(self, run):
        assert list(logged(run, "loss")) == list(range(1, 10))
        assert {3, 6, 9} <= {each["step"] for each in status(run)["checkpoints"]}

    def test_the_schedule_moves_once_an_update_and_not_at_an_epochs_end(self, run):
        rates = list(logged(run, "lr").values())
        assert rates == pytest.approx([0.05 * 0.5**step for step in range(9)])

    def test_validation_scores_all_errors_over_all_characters(self, run, learned, data):
        assert list(logged(run, "valid/wer")) == [3, 6, 9]
        rows = surefoot("predict", learned, "--data", data / "valid.jsonl").rows()
        lines = (data / "valid.jsonl").read_text().splitlines()
        references = [json.loads(line)["target"].replace(" ", "") for line in lines]
        expected = jiwer.cer(references, [row["text"].replace(" ", "") for row in rows])
        assert 0 < expected != 1
        assert results(learned)["valid"]["cer"] == pytest.approx(expected)

    def test_micro_batches_on_two_processes_give_the_whole_batchs_update(self, run, data, tmp_path):
        train(data, tmp_path, *self.WORDS, "micro_batch_size=2", "--nproc", 2).ok()
        torch.testing.assert_close(load_weights(tmp_path), load_weights(run), atol=1e-5, rtol=0)
        assert results(tmp_path)["valid"] == pytest.approx(results(run)["valid"], rel=1e-4)

    def test_resuming_needs_no_setting(self, run, data, tmp_path, monkeypatch):
        def killed(model, batch, info):
            return die() if info.step == 7 else model(**batch)

        def past_the_first_epoch(model, batch, info):
            assert info.step >= 3
            return model(**batch)

        monkeypatch.setattr(recipe, "loss_fn", killed)
        assert train(data, tmp_path, *self.WORDS).status == -9
        monkeypatch.setattr(recipe, "loss_fn", past_the_first_epoch)
        train(data, tmp_path, *self.WORDS).ok()
        assert status(tmp_path)["fingerprint"] == status(run)["fingerprint"]

    def test_a_non_finite_gradient_is_skipped_with_clipping_off(self, data, tmp_path, monkeypatch):
        def spoilt(model, batch, info):
            loss, stats, weight = model(**batch)
            if info.training and info.step == 1:
                loss.register_hook(lambda gradient: gradient * torch.inf)
            return loss, stats, weight

        monkeypatch.setattr(recipe, "loss_fn", spoilt)
        ended = train(data, tmp_path, "steps=3", "clip_norm=none", "save_every=1", "keep=4").ok()
        assert "skip" in ended.err.lower()
        first, second, third = (load_weights(tmp_path, step) for step in (1, 2, 3))
        torch.testing.assert_close(second, first, atol=0, rtol=0)
        assert not torch.equal(third["encoder.head.1.bias"], second["encoder.head.1.bias"])


def test_it_passes_the_drill(data):
    assert (
        "PASSED" in drill("speech", "--data", data, *TINY, "epochs=3", "batch_seconds=2").ok().out
    )


def tiny_wav2vec2(folder, kind, letters, **options):
    vocabulary = ["<s>", "<pad>", "|", *letters]
    config = Wav2Vec2Config(
        **{"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1},
        **{"conv_dim": (4, 4, 4), "conv_kernel": (10, 8, 8), "conv_stride": (5, 8, 8)},
        **{"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2},
        **{"num_attention_heads": 2, "num_codevectors_per_group": 4, "codevector_dim": 4},
        **{"vocab_size": len(vocabulary), "pad_token_id": 1, "mask_time_length": 20},
        **options,
    )
    model = kind(config)
    # As in wav2vec2-base-960h, the vector that masks features is not in the file.
    weights = {key: value for key, value in model.state_dict().items() if "masked_spec" not in key}
    model.save_pretrained(folder, state_dict=dict(weights))
    (folder / "vocab.json").write_text(json.dumps({t: i for i, t in enumerate(vocabulary)}))
    return weights


@pytest.mark.parametrize(
    ("kind", "letters", "norm", "keeps_head"),
    [
        (Wav2Vec2ForCTC, "AB天Z", "group", True),
        (Wav2Vec2ForCTC, "A", "layer", False),
        (Wav2Vec2ForPreTraining, "AB天", "group", False),
    ],
)
def test_fine_tuning_wav2vec2(data, tmp_path, kind, letters, norm, keeps_head):
    model, out = tmp_path / "model", tmp_path / "run"
    pretrained = tiny_wav2vec2(model, kind, letters, feat_extract_norm=norm)
    train(data, out, f"model={model}", "steps=2", "batch_size=2", "scheduler=none").ok()
    assert set(logged(out, "lr").values()) == {5e-5}

    first, last = (
        {key.removeprefix("encoder.network."): value for key, value in weights.items()}
        for weights in (load_weights(out, 0), load_weights(out))
    )
    frozen = "wav2vec2.feature_extractor.conv_layers.0.conv.weight"
    tuned = "wav2vec2.encoder.layers.0.attention.q_proj.weight"
    assert torch.equal(last[frozen], pretrained[frozen])
    assert torch.equal(first[tuned], pretrained[tuned])
    assert not torch.equal(last[tuned], pretrained[tuned])
    assert 0 < first["wav2vec2.masked_spec_embed"].min() < 1
    old_head = pretrained.get("lm_head.weight", torch.empty(0))
    assert torch.equal(first["lm_head.weight"], old_head) == keeps_head

    model.rename(tmp_path / "gone")  # the run folder alone is enough
    rows = surefoot("predict", out, "--data", data / "test.jsonl").rows()
    expected = jiwer.cer(["b天a", "ab天", "ba"], [row["text"].replace(" ", "") for row in rows])
    assert results(out)["test"]["cer"] == pytest.approx(expected)


def test_another_kind_of_model_is_refused(data, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "whisper"}')
    assert "not a plain wav2vec2" in train(data, tmp_path / "run", f"model={tmp_path}").refused()
    assert "width is fixed" in train(data, tmp_path / "run", "model=any", "width=8").refused()
