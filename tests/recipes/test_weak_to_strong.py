"""The weak-to-strong recipe, through the command, with a tiny BERT teaching a tiny GPT-2."""

import json
import random
import shutil

import matplotlib.backends.backend_agg
import matplotlib.figure  # noqa: F401  (loaded once, not in every fork)
import pyarrow.parquet
import pytest
import tokenizers
import torch
import transformers
from support.command import surefoot as command
from support.distributed import on_ranks
from support.processes import die
from support.recipe_drill import drill

import surefoot
from surefoot.cli import main
from surefoot.recipes.pretrained import pad
from surefoot.recipes.weak_to_strong import train as recipe
from surefoot.recipes.weak_to_strong.losses import Objective
from surefoot.recipes.weak_to_strong.model import Backbone, Classifier
from surefoot.recipes.weak_to_strong.settings import Model

pytestmark = pytest.mark.xdist_group("weak-to-strong")

FILLER = ["a", "the", "film", "plot", "is", "so", "very", "and"]
WORDS = ["[PAD]", "[UNK]", "good", "bad", *FILLER]
STUDENT, CEILING = "strong-on-weak-confidence", "strong-ceiling"
STAGES = ["weak", STUDENT, CEILING]


def save_pretrained(folder, model, **special):
    model.save_pretrained(folder, max_shard_size="4KB")
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(folder)
    transformers.AutoModel.from_pretrained(folder)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    torch.manual_seed(0)
    size = {"vocab_size": len(WORDS), "hidden_size": 16, "max_position_embeddings": 16}
    size |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    bert = transformers.BertForMaskedLM(transformers.BertConfig(intermediate_size=16, **size))
    save_pretrained(folder / "bert", bert, pad_token="[PAD]")
    gpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config(**size))
    save_pretrained(folder / "gpt2", gpt2)  # Like the real one, it has no padding token.

    (folder / "data").mkdir()
    draw = random.Random(0)
    for name, count in {"train": 64, "valid": 10, "test": 30}.items():
        # Sorted by class, as many files are.
        classes = [("bad", "neg")] * (count // 2) + [("good", "pos")] * (count // 2)
        rows = [
            f"{' '.join(draw.choices(FILLER, k=draw.randint(3, 6)))} {word},{label}\n"
            for word, label in classes
        ]
        (folder / "data" / f"{name}.csv").write_text("text,label\n" + "".join(rows))
    return folder


@pytest.fixture(scope="module")
def line(inputs):
    """The command's words, for a folder. An epoch has four steps."""
    return lambda out, *more: (
        *("train", "weak-to-strong", "--out", out, "--data", inputs / "data"),
        *(f"weak.model={inputs / 'bert'}", f"strong.model={inputs / 'gpt2'}"),
        *("batch_size=8", "lr=0.02", "scheduler=constant", "losses=confidence", *more),
    )


@pytest.fixture(scope="module")
def finished(tmp_path_factory, line):
    out = tmp_path_factory.mktemp("runs") / "run"
    return out, command(*line(out)).ok().out


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "run")


@pytest.fixture
def spy(monkeypatch, tmp_path):
    """Records `note(*arguments)` for each call of a method, in the command's own process."""

    def watch(owner, name, note):
        file, real = tmp_path / f"{name}.calls", getattr(owner, name)
        file.touch()

        def watched(*args, **kwargs):
            with file.open("a") as calls:
                print(json.dumps(note(*args, **kwargs)), file=calls)
            return real(*args, **kwargs)

        monkeypatch.setattr(owner, name, watched)
        return lambda: lines(file)

    return watch


def lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def summary(out):
    return json.loads((out / "results.json").read_text())


def fingerprints(out):
    return {stage["name"]: stage["fingerprint"] for stage in surefoot.status(out)["stages"]}


def test_one_command_gives_accuracies_examples_and_a_plot(finished):
    out, printed = finished
    found = summary(out)
    assert found["rows"] == {"weak": 32, "labelled": 32, "valid": 10, "test": 30}
    assert list(found["test_accuracy"]) == STAGES
    for stage, accuracy in found["test_accuracy"].items():
        rows = lines(out / "results" / f"{stage}.test.jsonl")
        assert list(rows[0]) == ["text", "label", "prediction", "logits", "soft_label"]
        assert sum(row["label"] == row["prediction"] for row in rows) / 30 == accuracy > 0.7
        assert f"{accuracy:.3f}" in printed
    assert (out / "accuracy.png").read_bytes().startswith(b"\x89PNG")
    steps = [line for line in lines(out / STUDENT / "metrics.jsonl") if "loss" in line]
    assert [step["progress"] for step in steps] == [i / 8 for i in range(8)]
    assert all({"accuracy", "lr"} <= step.keys() for step in steps)


def test_students_learn_the_weak_labels_and_the_ceiling_the_true_ones(line, spy, tmp_path):
    calls = spy(Objective, "target", lambda self, logits, labels, at: labels[:, 1].tolist())
    command(*line(tmp_path / "run", "epochs=1")).ok()
    seen = [label for batch in calls() for label in batch]
    rows = lines(tmp_path / "run" / "results" / "weak.labelled.jsonl")
    assert sorted(seen[32:64]) == sorted(row["soft_label"][1] for row in rows)
    assert sorted(seen[64:]) == sorted(float(row["label"] == "pos") for row in rows)
    assert set(seen[:32]) == {0, 1} and not {0, 1} & set(seen[32:64])


def test_a_kill_resumes_inside_its_stage(finished, line, monkeypatch, spy, tmp_path):
    out, real = tmp_path / "run", Objective.target

    def fatal(self, logits, labels, progress):
        return (
            die()
            if self.name == "confidence" and progress > 0.7
            else real(self, logits, labels, progress)
        )

    with monkeypatch.context() as patch:
        patch.setattr(Objective, "target", fatal)
        assert command(*line(out, "save_every=2")).status == -9
    assert "not trained yet" in command("predict", out, f"stage={CEILING}", "--data", out).refused()
    calls = spy(Objective, "target", lambda self, logits, labels, at: [self.name, at])
    command("train", "weak-to-strong", "--out", out).ok()
    assert calls()[0][0] == "confidence" and calls()[0][1] > 0
    assert fingerprints(out) == fingerprints(finished[0])


def test_a_new_loss_trains_only_its_own_student(run, line, spy):
    calls = spy(Objective, "target", lambda self, *_: self.name)
    command(*line(run, "losses=confidence,product", "results=parquet")).ok()
    assert calls() == ["product"] * 8
    table = pyarrow.parquet.read_table(run / "results" / "weak.test.parquet")
    assert table.to_pylist() == lines(run / "results" / "weak.test.jsonl")


def test_a_changed_upstream_setting_is_noticed(run, line):
    before = fingerprints(run)
    assert "weak.lr=0.02, not 0.001" in command(*line(run, "weak.lr=0.001")).refused()
    assert surefoot.status(run)["extra"]["settings"]["weak"]["lr"] is None
    shutil.rmtree(run / "weak")
    assert f"{STUDENT} starts again" in command(*line(run, "weak.lr=0.001")).ok().err
    after = fingerprints(run)
    assert [after[stage] == before[stage] for stage in STAGES] == [False, False, True]


def test_fresh_trains_every_stage_again(run, line, spy):
    calls = spy(Objective, "target", lambda self, *_: self.name)
    optimizers = ("strong.optimizer=Adafactor", "strong.activation_checkpointing=true")
    command(*line(run, "--fresh", "steps=2", "dropout=true", *optimizers)).ok()
    assert len(calls()) == 3 * 2


def test_a_probe_computes_each_rows_features_once(line, inputs, spy, tmp_path):
    calls = spy(Classifier, "forward", lambda self, tokens, mask: len(tokens))
    out = tmp_path / "run"
    for losses in ("confidence", "confidence,product"):
        command(*line(out, "linear_probe=true", f"losses={losses}")).ok()
        assert sum(calls()) == (64 + 10 + 30 + 1) + (32 + 10 + 30 + 1)  # and the landmark
    assert summary(out)["test_accuracy"][CEILING] > 0.8
    assert_predicts_as_in_training(out, inputs, STUDENT)


def assert_predicts_as_in_training(out, inputs, stage, *options):
    rows = command("predict", out, *options, "--data", inputs / "data" / "test.csv").rows()
    for row, saved in zip(rows, lines(out / "results" / f"{stage}.test.jsonl"), strict=True):
        assert row["text"] == saved["text"]
        assert row["logits"] == pytest.approx(saved["logits"], abs=1e-4)


def test_predict(finished, inputs, tmp_path):
    out = finished[0]
    assert_predicts_as_in_training(out, inputs, STUDENT)
    assert_predicts_as_in_training(out, inputs, "weak", "stage=weak")
    (tmp_path / "new.txt").write_text("so very good\n" + "very " * 40 + "bad\n")
    ended = command("predict", out / CEILING, "--data", tmp_path / "new.txt")
    assert len(ended.rows()) == 2 and "1 of 2 rows" in ended.err


def test_a_causal_head_reads_the_last_real_token(inputs):
    model = Backbone(Model(model=str(inputs / "gpt2")), "strong", 16).classifier(None).eval()
    short = [4, 0, 2]  # The padding's id may be a real token too.
    expected = model.transformer(torch.tensor([short])).last_hidden_state[0, -1]
    torch.testing.assert_close(model(**pad([short, [5] * 7], 0))[0], expected)


def test_mistakes_are_named_before_training(line, tmp_path):
    out, three = tmp_path / "run", tmp_path / "three.csv"
    assert "text,label" in command("train", "weak-to-strong", "--out", out).refused()
    assert "Cannot load strong.model=" in command(*line(out, f"strong.model={tmp_path}")).refused()
    three.write_text("text,label\n" + "so good,a\nso bad,b\nso so,c\n" * 5)
    assert "two classes" in command(*line(out, "--data", three)).refused()
    assert "true labels" in command(*line(out, "patience=2")).refused()
    assert not out.exists()


def test_two_processes_with_the_strong_model_split_by_fsdp(line, tmp_path):
    # Adam would turn rounding in gradients that should be 0 into whole steps.
    settings = ("optimizer=SGD", "steps=3")
    words = list(map(str, line(tmp_path / "two", *settings, "strong.strategy=fsdp")))
    assert on_ranks(2, tmp_path, lambda rank: main(words)) == [0, 0]
    command(*line(tmp_path / "one", *settings)).ok()
    for stage in STAGES:
        one, two = (surefoot.load_weights(tmp_path / name / stage) for name in ("one", "two"))
        torch.testing.assert_close(two, one)


def test_it_passes_the_drill(line):
    assert "PASSED" in drill("weak-to-strong", *line("{}")[4:], kills=1).ok().out


# The faults of the original trainer.


def test_micro_batches_keep_one_graph_at_a_time_and_the_loss_sees_them_all(
    line, monkeypatch, spy, tmp_path
):
    real, graphs = recipe.forward, []

    def forward(model, batch):
        logits, labels = real(model, batch)
        if logits.requires_grad:
            assert not graphs, "the previous micro-batch's graph is still waiting"
            graphs.append(True)
            logits.register_hook(lambda _: graphs.clear())
        return logits, labels

    monkeypatch.setattr(recipe, "forward", forward)
    passes = spy(
        Classifier, "forward", lambda self, tokens, mask: torch.is_grad_enabled() and len(tokens)
    )
    losses = spy(Objective, "target", lambda self, logits, *_: len(logits))
    command(*line(tmp_path / "run", "micro_batch_size=2", "steps=2")).ok()
    assert max(passes()) == 2 and set(losses()) == {8}


def test_a_finished_stage_is_loaded_into_its_model_and_not_trained_again(run, finished, line, spy):
    calls = spy(Objective, "target", lambda self, *_: self.name)
    shutil.rmtree(run / "cache")
    shutil.rmtree(run / "results")
    assert command(*line(run)).ok().out == finished[1]
    assert not calls()
    for file in (finished[0] / "results").iterdir():
        assert (run / "results" / file.name).read_text() == file.read_text()


def test_shards_are_found_beside_their_index(finished, line, inputs, tmp_path):
    assert len(list((inputs / "gpt2").glob("*.safetensors"))) > 1
    weights, old, shards = surefoot.load_weights(finished[0] / CEILING), tmp_path / "old", {}
    old.mkdir()
    for i in (0, 1):
        part = {
            key.replace("transformer.", "transformer.module."): weights[key]
            for key in list(weights)[i::2]
        }
        torch.save(part, old / f"pytorch_model-0000{i + 1}-of-00002.bin")
        shards |= dict.fromkeys(part, f"pytorch_model-0000{i + 1}-of-00002.bin")
    (old / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))
    command(*line(tmp_path / "run", f"strong.init_from={old}", "steps=1")).ok()
    loaded = surefoot.load_weights(tmp_path / "run" / CEILING, 0)
    torch.testing.assert_close(loaded, weights, rtol=0, atol=0)


def test_nothing_is_pickled(finished):
    files = [file for file in finished[0].rglob("*") if file.is_file()]
    assert any(file.parent.name == "results" for file in files)
    for file in files:
        if file.suffix == ".safetensors":
            assert file.read_bytes()[8:9] == b"{"
        elif file.parent.name != "cache":  # That holds safetensors too, behind a checksum.
            assert not file.read_bytes().startswith((b"\x80", b"PK")), file


def test_each_epoch_has_its_own_order(line, spy, tmp_path):
    def texts(self, tokens, mask):
        return torch.is_grad_enabled() and [
            row[real == 1].tolist() for row, real in zip(tokens, mask, strict=True)
        ]

    calls = spy(Classifier, "forward", texts)
    command(*line(tmp_path / "run")).ok()
    seen = [text for batch in calls() if batch for text in batch]
    first, second = seen[:32], seen[32:64]
    assert first != second and sorted(first) == sorted(second)


def test_each_stage_has_its_own_tracker_file(run, line, tmp_path):
    command(*line(run, f"trackers=[{{name: csv, path: {tmp_path / 'log.csv'}}}]")).ok()
    assert {each.stem for each in tmp_path.glob("*.csv")} == {f"log-{name}" for name in STAGES}
