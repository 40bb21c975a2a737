"""Each recipe from an old checkpoint or a pretrained model, through a kill, to another library."""

import itertools
import json
import random
import shutil
import signal

import numpy as np
import peft  # loaded once, not in every fork
import pytest
import safetensors.torch
import soundfile
import tokenizers
import torch
import torchmetrics  # noqa: F401
import transformers
from scipy.stats import pearsonr
from support.command import surefoot as command
from support.processes import die
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import dynamic_module_utils, pipeline

import surefoot
from surefoot.recipes import lora
from surefoot.recipes.molecule.model import EncoderDecoder
from surefoot.recipes.molecule.settings import Settings as MoleculeSettings
from surefoot.recipes.molecule.tokens import Vocabulary
from surefoot.recipes.pretrained import Pretrained
from surefoot.recipes.protein.tokens import ESM_TOKENS
from surefoot.recipes.settings import Lora
from surefoot.recipes.weak_to_strong.model import Probe, for_fine_tuning

SIZE = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
PEPTIDES = ["LAGVSERT", "KKLA", "TTSERGVALKAG"]
WORDS = ["[PAD]", "[UNK]", "[MASK]", "good", "bad", "a", "the", "film", "plot", "is"]
TEXTS = ["the film is good", "bad", "a plot is the bad film"]


@pytest.fixture(autouse=True)
def place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    torch.manual_seed(0)


def train(recipe, out, *words):
    return command("train", recipe, "--out", out, "progress=false", "save_every=1", *words)


def train_with_a_kill(recipe, out, *words, after=3):
    updates = itertools.count(1)
    with register_optimizer_step_post_hook(lambda *_: next(updates) < after or die()):
        assert train(recipe, out, *words).status == -signal.SIGKILL
    ended = train(recipe, out, *words).ok()
    assert "Resuming" in ended.err
    return ended


def predict(folder, name, lines, *words):
    with open(name, "w") as file:
        file.write("\n".join(lines))
    return command("predict", folder, "--data", name, *words).rows()


def write_table(header, rows):
    with open("data.csv", "w") as file:
        file.writelines(",".join(map(str, row)) + "\n" for row in [header, *rows])
    return "--data", "data.csv"


def scores(classifier, texts, **options):
    found = classifier(texts, top_k=None, **options)
    return [{each["label"]: each["score"] for each in row} for row in found]


def approx(rows):
    return [pytest.approx(row, abs=1e-4) for row in rows]


# Proteins


def esm(outputs):
    config = transformers.EsmConfig(
        **SIZE,
        **{"vocab_size": len(ESM_TOKENS), "pad_token_id": 1, "mask_token_id": 32},
        **{"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
        intermediate_size=16,
        initializer_range=0.3,
        position_embedding_type="rotary",
        num_labels=outputs,
    )
    model = transformers.EsmForSequenceClassification(config).eval()
    model.save_pretrained("esm")
    with open("vocab.txt", "w") as file:
        file.write("\n".join(ESM_TOKENS))
    tokenizer = transformers.EsmTokenizer("vocab.txt")
    tokenizer.save_pretrained("esm")
    return model, tokenizer(PEPTIDES, padding=True, return_tensors="pt")


def peptides(label):
    draw = random.Random(0)
    rows = [("".join(draw.choices("LAGVSERTK", k=9)), label(i)) for i in range(40)]
    return *write_table(("sequence", "label"), rows), "model=esm", "batch_size=8"


def save_as_saprot(model, inputs, *, optimizer=True):
    """With transformers 4.28's table of positions, which a rotary model never reads."""
    model.esm.embeddings.position_embeddings = torch.nn.Embedding(40, 16)
    named = list(model.named_parameters())
    plain = [p for name, p in named if "bias" in name or "LayerNorm.weight" in name]
    decayed = [p for _, p in named if all(p is not other for other in plain)]
    adam = torch.optim.AdamW([{"params": decayed}, {"params": plain}], lr=1e-4)
    for _ in range(2):
        model(**inputs).logits.sum().backward()
        adam.step()
        adam.zero_grad()
    state = {"global_step": 1, "epoch": 0, "best_value": 0.5, "optimizer": adam.state_dict()}
    torch.save({"model": model.state_dict(), **(state if optimizer else {})}, "old.pt")
    return model(**inputs).logits.detach()


def test_protein_from_a_saprot_checkpoint():
    model, inputs = esm(1)
    model.classifier.out_proj.bias.data.fill_(55)
    before = save_as_saprot(model, inputs)[:, 0].tolist()
    words = peptides(lambda i: 50 + i / 4)
    for folder in ("idle", "unbroken", "run"):
        assert surefoot.import_checkpoint("old.pt", folder).step == 2

    train("protein", "idle", *words, "steps=2").ok()
    assert [row["prediction"] for row in predict("idle", "new.txt", PEPTIDES)] == approx(before)

    train("protein", "unbroken", *words, "steps=8").ok()
    train_with_a_kill("protein", "run", *words, "steps=8")
    assert surefoot.status("run")["fingerprint"] == surefoot.status("unbroken")["fingerprint"]
    ours = [{"prediction": row["prediction"]} for row in predict("run", "new.txt", PEPTIDES)]
    assert ours != approx([{"prediction": each} for each in before])
    surefoot.export("run", "out", which="best")
    assert scores(pipeline("text-classification", "out"), PEPTIDES) == approx(ours)


@pytest.mark.parametrize("optimizer", [True, False])
def test_a_loaded_head_keeps_its_pooling_and_its_units(optimizer):
    model, inputs = esm(1)
    model.classifier.out_proj.bias.data.fill_(55)
    before = save_as_saprot(model, inputs, optimizer=optimizer)[:, 0].tolist()
    words = (*peptides(lambda i: 50 + i / 4), "lr=1e-12", "steps=1")
    if optimizer:
        train("protein", "run", *words, "init_from=old.pt").ok()
    else:
        surefoot.import_checkpoint("old.pt", "run")
        train("protein", "run", *words).ok()
    assert [row["prediction"] for row in predict("run", "new.txt", PEPTIDES)] == approx(before)


def test_protein_with_lora_and_its_own_pooling(tmp_path):
    model, _ = esm(2)
    words = (*peptides(lambda i: ["inert", "active"][i % 2]), "lr=0.02", "epochs=2")
    train_with_a_kill("protein", "run", *words, "lora.rank=2", "pooling=mean")
    trained = surefoot.load_weights("run")
    query = "encoder.layer.0.attention.self.query"
    base = model.esm.get_submodule(query).weight
    assert torch.equal(trained[f"esm.base_model.model.{query}.base_layer.weight"], base)

    ours = [row["probabilities"] for row in predict("run", "new.txt", PEPTIDES)]
    assert "trust_remote_code=True" in command("export", "run", "out", "--best").ok().err
    merged = safetensors.torch.load_file("out/model.safetensors")
    assert not any("lora" in key for key in merged)
    assert not torch.equal(merged[f"esm.{query}.weight"], base)
    classifier = pipeline("text-classification", "out", trust_remote_code=True)
    assert scores(classifier, PEPTIDES, batch_size=3) == approx(ours)
    with pytest.raises(ValueError, match="trust_remote_code"):
        pipeline("text-classification", "out", trust_remote_code=False)

    # The export starts another run, which needs it no more once it has trained.
    train("protein", "next", *words, "init_from=out", "lr=1e-12").ok()
    assert [row["probabilities"] for row in predict("next", "new.txt", PEPTIDES)] == approx(ours)
    shutil.rmtree(tmp_path / "out")
    assert "already finished" in train("protein", "next").ok().err


@pytest.mark.parametrize("source", ["first", "first.safetensors"])
def test_a_regression_is_handed_on_in_its_units(tmp_path, source):
    esm(1)
    words = peptides(lambda i: 1000 + 7.5 * i)
    train("protein", "first", *words, "steps=3", "pooling=mean", "lora.rank=1", "lr=0.02").ok()
    surefoot.export("first", "first.safetensors")
    before = [row["prediction"] for row in predict("first", "new.txt", PEPTIDES)]
    other = peptides(lambda i: i / 9)
    train("protein", "second", *other, f"init_from={source}", "steps=1", "lr=1e-12").ok()
    after = [row["prediction"] for row in predict("second", "new.txt", PEPTIDES)]
    assert after == pytest.approx(before, rel=1e-5)


def test_pearson_and_r2(tmp_path):
    esm(1)
    draw = random.Random(0)
    sequences = ["".join(draw.choices("LAGK", k=9)) for _ in range(40)]
    truth = np.array([100.5 + each.count("K") for each in sequences])
    marks = ["train"] * 24 + ["valid"] + ["test"] * 15
    data = write_table(("sequence", "label", "set"), zip(sequences, truth, marks, strict=True))
    train("protein", "run", *data, "model=esm", "steps=4", "lr=0.01", "best=min:rmse").ok()
    found = np.array([row["prediction"] for row in predict("run", "new.txt", sequences[25:])])
    results, truth = json.loads((tmp_path / "run/results.json").read_text()), truth[25:]
    assert results["test"]["pearson"] == pytest.approx(pearsonr(found, truth)[0], abs=1e-3)
    r2 = 1 - np.mean((found - truth) ** 2) / truth.var()
    assert results["test"]["r2"] == pytest.approx(r2, abs=1e-3)
    assert results["valid"]["r2"] is None  # of one row


def test_lora_targets_that_do_not_exist_are_refused_with_those_that_do():
    esm(2)
    words = (*peptides(lambda i: i % 2), "lora.rank=2", "lora.targets=q_proj")
    assert "query, key, value" in train("protein", "run", *words).refused()


# Texts


def with_tokenizer(folder, model, **special):
    model.save_pretrained(folder)
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)
    return model.eval()


def gpt2():
    sizes = {"vocab_size": len(WORDS), "max_position_embeddings": 16, "initializer_range": 0.3}
    config = transformers.GPT2Config(**SIZE, **sizes, bos_token_id=1, eos_token_id=None)
    return with_tokenizer("base", transformers.GPT2LMHeadModel(config))


def reviews():
    config = transformers.BertConfig(**SIZE, vocab_size=len(WORDS), intermediate_size=16)
    with_tokenizer("bert", transformers.BertForMaskedLM(config), pad_token="[PAD]")
    draw = random.Random(0)
    ends = [("good", "pos"), ("good", "pos"), ("bad", "neg")] * 14
    rows = [(" ".join([*draw.choices(WORDS[5:], k=3), word]), label) for word, label in ends]
    return *write_table(("text", "label"), rows), "weak.model=bert", "strong.model=base", "lr=0.01"


def soft_labels(folder, *words):
    rows = predict(folder, "new.txt", TEXTS, *words)
    return [dict(zip(["neg", "pos"], row["soft_label"], strict=True)) for row in rows]


@pytest.mark.parametrize("probe", [False, True])
def test_weak_to_strong(probe):
    gpt2()
    words = (*reviews(), "batch_size=8", "transfer_epochs=3", f"linear_probe={probe}")
    train_with_a_kill("weak-to-strong", "run", *words, after=9)
    steps = [stage["step"] for stage in surefoot.status("run")["stages"]]
    assert steps == [2 * 3, 3 * 3, 2 * 3]

    surefoot.export("run/strong-on-weak-cross-entropy", "student")
    student = pipeline("text-classification", "student")
    assert type(student.model) is transformers.GPT2ForSequenceClassification
    assert scores(student, TEXTS, batch_size=3) == approx(soft_labels("run"))
    surefoot.export("run/weak", "weak")
    weak = pipeline("text-classification", "weak", trust_remote_code=True)
    assert scores(weak, TEXTS, batch_size=3) == approx(soft_labels("run", "stage=weak"))


def test_a_probe_refuses_a_backbone_that_has_changed(tmp_path):
    model = gpt2()
    train("weak-to-strong", "run", *reviews(), "linear_probe=true", "steps=1").ok()
    assert soft_labels("run")
    torch.nn.init.normal_(model.transformer.wpe.weight)
    model.save_pretrained("base")
    (tmp_path / "new.txt").write_text(TEXTS[0])
    assert "has changed since" in command("predict", "run", "--data", "new.txt").refused()


def test_a_probe_starts_fine_tuning_as_a_head_on_raw_features():
    features = 5 + 3 * torch.randn(8, 4)
    probe = Probe(features, 2)
    probe.score.reset_parameters()
    head = for_fine_tuning(probe.state_dict())
    torch.testing.assert_close(
        features @ head["score.weight"].T + head["score.bias"], probe(features)
    )


def test_lora_refuses_a_tied_layer_and_a_mistyped_one(monkeypatch):
    monkeypatch.setattr(peft, "get_peft_model", lambda model, _: model)  # its first call is slow
    model = gpt2()
    for tied in ("wte", "lm_head"):
        with pytest.raises(surefoot.SurefootError, match=f"{tied} shares its weight"):
            lora.adapted(model, Lora(rank=2, targets=("c_attn", tied)))
    with pytest.raises(surefoot.SurefootError, match=r"no c_porj\. .* are named c_attn, c_proj"):
        lora.adapted(model, Lora(rank=2, targets=("c_attn", "c_porj")), new=True)


def test_a_pretrained_model_with_a_hole_is_refused(tmp_path):
    model = gpt2()
    weights = {key: w for key, w in model.state_dict().items() if "ln_f.weight" not in key}
    model.save_pretrained(tmp_path / "holed", state_dict=weights)
    with pytest.raises(surefoot.SurefootError, match=r"lacks 1 of the weights .* ln_f\.weight"):
        Pretrained(str(tmp_path / "holed"), setting="model", extra="lm").backbone()


def test_the_original_weak_to_strong_classifier_is_imported_as_a_stage():
    old = torch.nn.Module()
    old.lm = gpt2()
    old.transformer, old.score = old.lm.transformer, torch.nn.Linear(16, 2, bias=False)
    torch.save(old.state_dict(), "pytorch_model.bin")
    surefoot.import_checkpoint("pytorch_model.bin", "run/strong-ceiling", step=2)
    train("weak-to-strong", "run", *reviews(), "steps=2").ok()
    states = [old.transformer(torch.tensor([[*map(WORDS.index, t.split())]]))[0] for t in TEXTS]
    before = [old.score(each[0, -1]).softmax(0).tolist() for each in states]
    assert [[*row.values()] for row in soft_labels("run", "stage=strong-ceiling")] == approx(before)


@pytest.mark.parametrize("more", [()])
def test_lm(tmp_path, more):
    gpt2()
    (tmp_path / "text.txt").write_text("the film is good a plot is bad\n" * 30)
    words = ("--data", "text.txt", "model=base", "context=8", "steps=6", "lr=0.02", *more)
    train_with_a_kill("lm", "run", *words, "sample_tokens=1")
    rows = predict("run", "new.txt", TEXTS[:2], "temperature=0", "tokens=3")
    surefoot.export("run", "out")
    writer = pipeline("text-generation", "out")
    for row in rows:
        [found] = writer(row["text"], max_new_tokens=3, do_sample=False, return_full_text=False)
        assert found["generated_text"].strip() == row["continuation"]
    ids = writer.tokenizer(TEXTS[0], return_tensors="pt").input_ids
    assert writer.model(ids, labels=ids).loss.item() == pytest.approx(rows[0]["loss"], abs=1e-5)


def test_a_config_cannot_make_a_recipe_fetch_a_kernel(tmp_path):
    gpt2()
    config = json.loads((tmp_path / "base/config.json").read_text())
    config["attn_implementation"] = "kernels-community/flash-attn"
    (tmp_path / "base/config.json").write_text(json.dumps(config))
    (tmp_path / "text.txt").write_text("the film is good a plot is bad\n" * 30)
    words = ("--data", "text.txt", "model=base", "context=8", "steps=1", "sample_tokens=1")
    train("lm", "run", *words).ok()  # offline, so a fetch would fail


def test_a_script_stores_its_tokenizer(tmp_path):
    model, tokenizer = gpt2(), transformers.AutoTokenizer.from_pretrained("base")
    trainer = surefoot.Trainer(
        "run", model, lambda m, b: m(b, labels=b).loss, batch_size=2, tokenizer=tokenizer
    )
    trainer.fit(torch.randint(len(WORDS), (4, 5)), steps=2)
    shutil.rmtree("base")
    surefoot.export("run", "out")
    assert pipeline("text-generation", "out").tokenizer(TEXTS) == tokenizer(TEXTS)

    (tmp_path / "run/tokenizer.zip").write_bytes(b"PK")
    with pytest.raises(surefoot.SurefootError, match=r"tokenizer\.zip is damaged"):
        surefoot.export("run", "other")
    with pytest.raises(surefoot.SurefootError, match="save_pretrained"):
        surefoot.Trainer("run", model, tokenizer="base")


# Speech and molecules


def recordings(texts):
    noise = np.random.default_rng(0)
    for i in range(len(texts)):
        soundfile.write(f"{i}.wav", noise.normal(size=8000) * 0.1, 16000)
    return write_table(("source", "target"), [(f"{i}.wav", text) for i, text in enumerate(texts)])


def test_speech_from_a_trainer_checkpoint_of_wav2vec2(tmp_path):
    tokens = ["<s>", "<pad>", "<unk>", "|", "A", "B"]
    config = transformers.Wav2Vec2Config(
        **SIZE,
        **{"conv_dim": (4, 4, 4), "conv_kernel": (10, 8, 8), "conv_stride": (5, 8, 8)},
        **{"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2},
        **{"vocab_size": len(tokens), "pad_token_id": 1, "initializer_range": 0.5},
        feat_extract_norm="layer",
        intermediate_size=16,
    )
    transformers.Wav2Vec2ForCTC(config).save_pretrained("old")
    (tmp_path / "old/vocab.json").write_text(json.dumps({t: i for i, t in enumerate(tokens)}))
    (tmp_path / "old/trainer_state.json").write_text('{"global_step": 2, "epoch": 0.5}')
    surefoot.import_checkpoint("old", "run")
    words = (*recordings(["ab", "b a"] * 5), "model=old", "steps=6", "batch_size=2")
    train_with_a_kill("speech", "run", *words, "deterministic=true")

    rows = command("predict", "run", "--data", "data.csv").rows()
    assert any(row["text"] for row in rows)
    surefoot.export("run", "out", which="best")
    listener = pipeline("automatic-speech-recognition", "out")
    found = [listener(soundfile.read(row["source"], dtype="float32")[0]) for row in rows]
    assert [each["text"].split() for each in found] == [row["text"].split() for row in rows]


def test_a_pretrained_head_keeps_its_rows_when_the_alphabet_grows(tmp_path):
    config = transformers.Wav2Vec2Config(
        **SIZE,
        **{"conv_dim": (4, 4, 4), "conv_kernel": (10, 8, 8), "conv_stride": (5, 8, 8)},
        **{"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "vocab_size": 4},
        intermediate_size=16,
    )
    (old := transformers.Wav2Vec2ForCTC(config).eval()).save_pretrained("old")
    (tmp_path / "old/vocab.json").write_text('{"<pad>": 0, "|": 1, "A": 2, "B": 3}')
    words = (*recordings(["ab.", "b a"] * 5), "model=old", "steps=4", "lr=1e-12", "batch_size=2")
    train_with_a_kill("speech", "run", *words)
    surefoot.export("run", "out")
    new, wave = transformers.Wav2Vec2ForCTC.from_pretrained("out"), torch.randn(1, 8000)
    assert new.config.vocab_size == 5
    torch.testing.assert_close(new(wave).logits[..., :4], old(wave).logits)
    assert torch.equal(new(wave).logits.argmax(-1), old(wave).logits.argmax(-1))


def test_a_loaded_recogniser_keeps_its_letters_and_learns_new_ones():
    small = ("width=16", "layers=1", "heads=2", "mel_bins=12")
    train("speech", "first", *recordings(["yz", "z y"] * 5), *small, "steps=1").ok()
    words = (*recordings(["az", "z a"] * 5), "init_from=first", "steps=4", "lr=1e-12")
    train_with_a_kill("speech", "second", *words)
    assert surefoot.status("second")["extra"]["family"]["symbols"] == ["", " ", "y", "z", "a"]
    first, second = surefoot.load_weights("first"), surefoot.load_weights("second")
    torch.testing.assert_close({key: second[key][: len(first[key])] for key in first}, first)


def test_molecules_from_an_earlier_run(tmp_path):
    def molecules(*ends):
        return write_table(("smiles",), [("C" * n + end,) for n in range(1, 8) for end in ends])

    small = ("width=16", "layers=1", "heads=2", "max_tokens=16")
    train("molecule", "first", *molecules("O", "N"), *small, "batch_size=4", "epochs=1").ok()
    words = (*molecules("O", "Br"), "init_from=first", "batch_size=4", "epochs=2", "keep_every=99")
    train_with_a_kill("molecule", "run", *words)
    first, start = surefoot.load_weights("first"), surefoot.load_weights("run", 0)
    torch.testing.assert_close({key: start[key][: len(first[key])] for key in first}, first)
    extra = surefoot.status("run")["extra"]
    assert extra["vocabulary"] == [*surefoot.status("first")["extra"]["vocabulary"], "Br"]

    [row] = predict("run", "new.smi", ["CCBr"])
    surefoot.export("run", "out.safetensors", which="best")
    vocabulary = Vocabulary(extra["vocabulary"])
    model = EncoderDecoder(MoleculeSettings(**extra["settings"]), len(vocabulary)).eval()
    model.load_state_dict(safetensors.torch.load_file("out.safetensors"))
    embedding, _ = model(torch.tensor([vocabulary.encode("CCBr", 16)]))
    assert embedding[0].tolist() == pytest.approx(row["embedding"], abs=1e-5)
