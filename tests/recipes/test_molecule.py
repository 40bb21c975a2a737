"""The molecule recipe: tokens, masks, losses, both modes, and the faults of SMI-TED's trainer."""

import csv
import json
import os
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import pytest
import rdkit.Chem  # noqa: F401  (imported once, for every fork)
import torch
import torch.nn.functional as F
from support.command import surefoot
from support.processes import die
from support.recipe_drill import drill

from surefoot import load_weights, status
from surefoot.folder.folder import Staging
from surefoot.recipes.molecule import losses, reading
from surefoot.recipes.molecule.data import Molecules, Tokens, collate
from surefoot.recipes.molecule.model import Encoder, EncoderDecoder
from surefoot.recipes.molecule.settings import Settings
from surefoot.recipes.molecule.tokens import END, MASK, SPECIAL, START, Vocabulary, mask, tokenize
from surefoot.recipes.molecule.train import phases
from surefoot.recipes.tasks import area_under_roc

SMILES = [
    start + "C" * length + end
    for start, end in [("", "O"), ("", "Cl"), ("", "(=O)O"), ("N", "c1ccccc1"), ("", "[NH3+]")]
    for length in (2, 3, 5, 8)
]
TINY = ("width=16", "layers=1", "heads=2", "max_tokens=24", "batch_size=4", "progress=false")
# 20 molecules by 4: the encoder takes three steps of each epoch, and the decoder two.
TWO_EPOCHS = ("epochs=2", "save_every=1", "keep=20", "dropout=0.1")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("molecules")
    (folder / "train.smi").write_text("\n".join(SMILES))
    (folder / "valid.smi").write_text("\n".join(SMILES[::3]))
    (folder / "test.smi").write_text("\n".join([*SMILES[1::4], "CC[Pt]", "C" * 40]))
    return folder


def train(data, out, *words):
    return surefoot("train", "molecule", "--data", data, "--out", out, *TINY, *words)


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    return SimpleNamespace(out=out, said=" ".join(train(data, out, *TWO_EPOCHS).ok().err.split()))


def logged(out, key):
    lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return {line["step"]: line[key] for line in lines if key in line}


def changed_parts(out, steps):
    """For each step, the parts with a tensor that changed, and those with one that did not."""
    for before, after in pairwise(load_weights(out, step) for step in range(steps + 1)):
        same = {key: torch.equal(before[key], after[key]) for key in before}
        yield tuple({key.split(".")[0] for key in same if same[key] == want} for want in (0, 1))


def small(**given):
    torch.manual_seed(0)
    settings = Settings(width=16, layers=1, heads=2, max_tokens=24, mask_share=0.3, **given)
    vocabulary = Vocabulary.of(SMILES)
    rows = [{"molecule": each} for each in SMILES]
    samples = list(Molecules(rows, vocabulary, settings, training=False))
    return EncoderDecoder(settings, len(vocabulary)), samples


def test_tokens():
    tokens = r"Br C ( Cl ) = [13C@@H] %12 1 2 c n / \ # . [Na+] S c * %(100) - >".split()  # noqa: SIM905
    assert tokenize("".join(tokens)) == tokens


@pytest.mark.parametrize(
    ("smiles", "reason"),
    [
        ("CCX", "'X' at position 3"),
        ("CC O", "' ' at position 3"),  # RDKit alone reads ethane, named O
        ("CC–O", "at position 3"),  # noqa: RUF001
        ("C[NH", r"'\[' at position 2"),
        ("C1CC", "cannot parse"),
        ("CN(C)(C)(C)C", "valence"),
        ("C" * 5001, "5,001 characters"),
    ],
    ids=lambda value: value[:12],
)
def test_invalid_molecules_have_a_reason(smiles, reason, capfd):
    with pytest.raises(ValueError, match=reason):
        reading.canonical_form(smiles)
    assert capfd.readouterr().err == ""


def test_masking_shares():
    torch.manual_seed(0)
    ids = torch.tensor([START, *[7] * 200, END, 0]).repeat(1000, 1)
    masked, chosen = mask(ids, 0.15, vocabulary_size=1000)
    assert not chosen[ids != 7].any()
    assert torch.equal(masked[~chosen], ids[~chosen])
    assert chosen[ids == 7].float().mean() == pytest.approx(0.15, abs=0.005)
    fates = masked[chosen]
    assert (fates == MASK).float().mean() == pytest.approx(0.8, abs=0.01)
    assert (fates == 7).float().mean() == pytest.approx(0.1, abs=0.01)
    assert fates[fates != MASK].min() == len(SPECIAL)


def test_smi_teds_decoders_loss_is_cross_entropy_plus_the_latents_error():
    model, samples = small(latent=None)
    ids = samples[5].ids
    embeddings = model.encoder(ids[None])[0]
    flat = torch.cat([embeddings, torch.zeros(24 - len(ids), 16)]).flatten()
    latent = model.decoder.squeeze(flat)
    logits = model.decoder.head(model.decoder.widen(latent).view(24, 16))
    expected = F.cross_entropy(logits[: len(ids)], ids) + F.mse_loss(latent, embeddings.mean(0))
    torch.testing.assert_close(losses.decoder_loss(model, collate([samples[5]])).value, expected)


def test_a_chunk_with_no_chosen_token_has_no_weight():
    model, samples = small()
    ids = samples[0].ids[None]
    loss = losses.encoder_loss(model, Tokens(ids, ids, torch.zeros_like(ids, dtype=torch.bool)))
    assert (loss.value, loss.weight) == (0, 0)


@pytest.mark.parametrize(
    ("share", "epoch_steps", "expected"),
    [(0.4, 5, "eeeddeeedd"), (0.01, 3, "eedeed"), (0.99, 3, "eddedd"), (0.4, 1, "ed")],
)
def test_both_phases_get_a_turn_however_small_the_data(share, epoch_steps, expected):
    encoder, _ = phases(Settings(decoder_share=share), epoch_steps)
    turns = [
        encoder.when(SimpleNamespace(epoch=epoch, epoch_progress=step / epoch_steps))
        for epoch in range(2)
        for step in range(epoch_steps)
    ]
    assert "".join("e" if turn else "d" for turn in turns) == expected


def test_in_each_phase_only_that_phases_weights_change(run):
    encoder, decoder = ({"encoder"}, {"decoder"}), ({"decoder"}, {"encoder"})
    assert list(changed_parts(run.out, 10)) == ([encoder] * 3 + [decoder] * 2) * 2


def test_direct_mode_trains_every_weight_in_each_step(data, tmp_path):
    train(data, tmp_path, "mode=direct", "steps=2", "save_every=1", "keep=3").ok()
    assert list(changed_parts(tmp_path, 2)) == [({"encoder", "decoder"}, set())] * 2


def test_losses_are_written_as_csv(run):
    with (run.out / "metrics.csv").open() as file:
        table = {int(row["step"]): float(row["loss"]) for row in csv.DictReader(file)}
    assert table == logged(run.out, "loss")
    assert len(table) == 10


@pytest.mark.parametrize("mode", ["two-phase", "direct"])
def test_it_learns_to_reconstruct_and_predict_agrees(data, tmp_path, mode):
    words = ("epochs=60", "eval_every=1000", "batch_size=10", "width=32", "lr=0.01")
    train(data, tmp_path, f"mode={mode}", "decoder_lr=0.01", *words).ok()
    scores = json.loads((tmp_path / "results.json").read_text())["test"]
    rows = surefoot("predict", tmp_path, "--data", data / "test.smi").rows()
    exact = [row["exact"] for row in rows]
    assert sum(exact) >= 3
    assert exact[-2:] == [False, False]  # an unknown token, and a truncated molecule
    assert scores["exact_reconstruction"] == pytest.approx(sum(exact) / len(exact))
    masked = list(logged(tmp_path, "masked_loss").values())
    assert sum(masked[-10:]) / 10 < masked[0] / 2


def test_an_embedding_depends_on_neither_spelling_nor_neighbours(run, tmp_path):
    (tmp_path / "new.smi").write_text("CCO ethanol\nNCCCCCCCCc1ccccc1 long\nOCC again\n")
    first, other, again = surefoot(
        "predict", run.out, "--data", tmp_path / "new.smi", "batch_size=2"
    ).rows()
    assert (again["line"], again["name"], again["smiles"]) == (3, "again", "OCC")
    assert len(first["embedding"]) == 16
    assert again["embedding"] == pytest.approx(first["embedding"], abs=1e-5)
    assert other["embedding"] != pytest.approx(first["embedding"], abs=1e-2)


def labelled(folder, label):
    rows = "\n".join(["smiles,y", *(f"{each},{label(each)}" for each in SMILES)])
    folder.mkdir()
    for split in ("train", "valid", "test"):
        (folder / f"{split}.csv").write_text(rows)
    return folder


def test_fine_tuning_starts_from_the_encoder_and_its_auc_is_that_of_the_predictions(run, tmp_path):
    positive = {each: each.count("C") % 2 for each in SMILES}
    data, out = labelled(tmp_path / "data", positive.get), tmp_path / "run"
    train(data, out, "label_column=y", f"init_from={run.out}", "epochs=2", "keep_every=99").ok()
    start, parent = load_weights(out, 0), load_weights(run.out)
    assert [key for key in start if key not in parent] == ["head.weight", "head.bias"]
    assert all(torch.equal(start[key], parent[key]) for key in start if key in parent)

    rows = surefoot("predict", out, "--data", data / "test.csv").rows()
    no, yes = (
        [row["probabilities"]["1"] for row in rows if positive[row["smiles"]] == label]
        for label in (0, 1)
    )
    ranked_right = sum(a < b for a in no for b in yes) / (len(no) * len(yes))
    scores = json.loads((out / "results.json").read_text())["test"]
    assert scores["auc"] == pytest.approx(ranked_right)


def test_auc_leaves_out_absent_classes_and_reads_small_logits_as_logits():
    auc = area_under_roc(3)
    auc.update(torch.tensor([[0.9, 1.0, 0.0]]), torch.tensor([1]))
    auc.update(torch.tensor([[1.5, 0.0, 0.0]]), torch.tensor([0]))
    assert auc.compute() == 1


def test_with_one_class_in_valid_the_loss_chooses_the_best_checkpoint(tmp_path):
    data, out = labelled(tmp_path / "data", lambda each: len(each) % 2), tmp_path / "run"
    (data / "valid.csv").write_text("smiles,y\nCO,1\nCCl,1")
    assert "valid has no AUC" in train(data, out, "label_column=y", "steps=2").ok().err
    assert "loss" in status(out)["best"]["key"]
    assert json.loads((out / "results.json").read_text())["valid"]["auc"] is None


def test_weights_that_lose_their_meaning_are_refused_or_named(run, tmp_path):
    export, first = tmp_path / "model.pt", tmp_path / "first"
    surefoot("export", run.out, export).ok()
    words = ("label_column=y", "steps=1")
    data = labelled(tmp_path / "data", lambda each: "ab"[len(each) % 2])
    assert "no list of tokens" in train(data, first, *words, f"init_from={export}").refused()
    train(data, first, *words, f"init_from={export}", "init_partial=true").ok()
    other = labelled(tmp_path / "other", lambda each: "xy"[len(each) % 2])
    said = train(other, tmp_path / "next", *words, f"init_from={first}").ok().err
    assert "tells a, b apart" in said


def test_a_measured_property_is_learnt_in_its_own_units_which_a_loaded_head_keeps(tmp_path):
    data, out = labelled(tmp_path / "data", lambda each: 100.5 * len(each)), tmp_path / "run"
    train(data, out, "label_column=y", "epochs=20", "eval_every=999", "lr=0.01").ok()
    rows = surefoot("predict", out, "--data", data / "test.csv").rows()
    predicted = [row["prediction"] for row in rows]
    assert predicted == pytest.approx([100.5 * len(each) for each in SMILES], abs=150)

    other, next_ = labelled(tmp_path / "other", lambda each: len(each) / 4), tmp_path / "next"
    train(other, next_, "label_column=y", f"init_from={out}", "steps=1", "lr=1e-9").ok()
    rows = surefoot("predict", next_, "--data", data / "test.csv").rows()
    assert [row["prediction"] for row in rows] == pytest.approx(predicted, rel=1e-4)


def test_without_data_it_shows_a_file(tmp_path):
    assert "aspirin" in surefoot("train", "molecule", "--out", tmp_path).refused()


def test_invalid_molecules_are_named_by_line_and_skipped_on_request(tmp_path):
    rows = [f'{number},"a, b",1,{smiles}' for number, smiles in enumerate(SMILES)]
    rows[2], rows[9] = "2,x,0,CN(C)(C)(C)C", "9,y,1,CC?O"
    table, out = tmp_path / "table.csv", tmp_path / "run"
    table.write_text("\r\n".join(["num,name,p_np,smiles", *rows]))
    message = train(table, out, "steps=1").refused()
    assert "table.csv, line 4: invalid molecule: Explicit valence" in message
    assert "table.csv, line 11: invalid molecule: '?' at position 3" in message
    assert not out.exists()
    assert (
        "before the decoder's turn" in train(table, out, "steps=1", "skip_bad_rows=true").ok().err
    )


def test_it_passes_the_drill(data):
    assert "PASSED" in drill("molecule", "--data", data, *TINY, "epochs=4", "dropout=0.1").ok().out


class TestFaultsOfSmiTed:
    def test_two_processes_train_one_model(self, data, tmp_path):
        words = ("epochs=2", "micro_batch_size=2", "optimizer=SGD", "lr=0.1", "decoder_lr=0.1")
        train(data, tmp_path / "one", *words).ok()
        train(data, tmp_path / "two", *words, "activation_checkpointing=true", "--nproc", 2).ok()
        one, two = load_weights(tmp_path / "one"), load_weights(tmp_path / "two")
        torch.testing.assert_close(two, one, atol=1e-5, rtol=0)

    def test_a_kill_in_the_decoders_turn_resumes_there_and_loads_no_skipped_batch(
        self, run, data, tmp_path, monkeypatch
    ):
        out, loads = tmp_path / "run", tmp_path / "loads"
        decoder_loss, get, tester = losses.decoder_loss, Molecules.__getitem__, os.getpid()

        def killed(model, batch, info):
            return die() if info.step == 9 else decoder_loss(model, batch)

        def counted(self, index):
            with loads.open("a") as file:  # not in the forks that try the data out at a start
                file.write("x" * (self.training and os.getppid() == tester))
            return get(self, index)

        with monkeypatch.context() as patch:
            patch.setattr(losses, "decoder_loss", killed)
            assert train(data, out, *TWO_EPOCHS).status == -9
        saved = status(out)["step"]
        assert saved in (8, 9)  # the newest save may still have been in flight
        monkeypatch.setattr(Molecules, "__getitem__", counted)
        train(data, out, *TWO_EPOCHS).ok()
        assert len(loads.read_text()) == 4 * (10 - saved)
        assert status(out)["fingerprint"] == status(run.out)["fingerprint"]

    def test_weights_and_optimizers_never_come_from_different_steps(
        self, run, data, tmp_path, monkeypatch
    ):
        write = Staging.write

        def killed_after_one_file(self, file, blobs):
            written = write(self, file, blobs)
            return die() if status(tmp_path)["step"] == 6 else written

        with monkeypatch.context() as patch:
            patch.setattr(Staging, "write", killed_after_one_file)
            assert train(data, tmp_path, *TWO_EPOCHS).status == -9
        assert status(tmp_path)["step"] == 6
        train(data, tmp_path, *TWO_EPOCHS).ok()
        assert status(tmp_path)["fingerprint"] == status(run.out)["fingerprint"]

    @pytest.mark.parametrize(
        ("given", "loss_fn"),
        [
            ({}, losses.encoder_loss),
            ({}, losses.decoder_loss),
            ({"latent": None}, losses.decoder_loss),
            ({"mode": "direct"}, partial(losses.direct_loss, mask_share=0.3)),
        ],
    )
    def test_unequal_chunks_weigh_up_to_the_whole_batch(self, given, loss_fn):
        model, samples = small(**given)
        chunks = [loss_fn(model, collate(chunk)) for chunk in (samples[:2], samples[2:])]
        weighted = sum(c.value * c.weight for c in chunks) / sum(c.weight for c in chunks)
        whole = loss_fn(model, collate(samples)).value
        torch.testing.assert_close(weighted, whole)
        assert not torch.isclose(sum(c.value for c in chunks) / 2, whole)

    def test_the_encoder_is_back_in_training_mode_after_the_decoders_turn(
        self, data, tmp_path, monkeypatch
    ):
        modes, forward = tmp_path / "modes", Encoder.forward

        def spy(self, ids):
            with modes.open("a") as file:
                file.write("t" if self.blocks[0].dropout.training else "e")
            return forward(self, ids)

        monkeypatch.setattr(Encoder, "forward", spy)
        train(data, tmp_path / "run", "epochs=2", "eval_every=100").ok()
        assert modes.read_text()[:10] == "ttteetttee"

    def test_long_molecules_and_unknown_tokens_are_counted(self, run, data):
        assert f"1 of 34 rows in {data} are longer than 24 tokens and are truncated" in run.said
        assert f"1 of 34 molecules in {data} have tokens that training lacks" in run.said
        assert f"[Pt] ({data / 'test.smi'}, line 6)" in run.said
        assert "12 of 14 held-out molecules are also trained on" in run.said
