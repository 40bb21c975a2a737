"""The manifest of a checkpoint that many processes wrote."""

import json
from pathlib import Path

import pytest
import torch.distributed.fsdp  # noqa: F401, slow to import, so once here and not in each fork
from support.distributed import on_ranks
from support.distributed_scenarios import assert_same_state, train

from surefoot.checkpoint import writer
from surefoot.checkpoint.writer import merge
from surefoot.folder import document, manifest
from surefoot.storage.content import Invalid


@pytest.fixture
def made_up(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    monkeypatch.setattr(manifest, "MANY_PIECES", 0)
    from benchmarks.ranks import report

    return lambda ranks: merge(1, [report(rank, ranks, 1) for rank in range(ranks)], {})


def test_a_70b_model_on_1024_ranks_fits(made_up):
    one_layer = made_up(1024)
    data = manifest.encode(one_layer)
    assert manifest.decode(data, "manifest") == one_layer
    assert 80 * len(data) < document.MAX_BYTES


@pytest.mark.parametrize(
    "piece",
    [
        [],
        [0, 5],
        [2, 5, "0" * 32],
        [-1, 5, "0" * 32],
        [False, 5, "0" * 32],
        [0, "5", "0" * 32],
        [0, 5, "x"],
        [0, 1 << 40, "0" * 32],
    ],
)
def test_a_malformed_short_piece_is_refused(made_up, piece):
    content = json.loads(manifest.encode(made_up(2)))
    pieces = content["tensors"]["model/model.norm.weight"]["pieces"]
    pieces[0] = [0, 5, "0" * 32]
    manifest.decode(document.dump(content, "manifest"), "manifest")
    pieces[0] = piece
    with pytest.raises(Invalid):
        manifest.decode(document.dump(content, "manifest"), "manifest")


def test_only_the_writer_merges_and_short_pieces_resume(tmp_path, monkeypatch):
    merges = []
    monkeypatch.setattr(manifest, "MANY_PIECES", 0)
    monkeypatch.setattr(writer, "merge", lambda *given: merges.append(None) or merge(*given))

    def work(rank):
        train(tmp_path / "straight", "tied", "fsdp", steps=3)
        for steps in (2, 3):
            train(tmp_path / "resumed", "tied", "fsdp", steps=steps)
        return bool(merges)

    assert on_ranks(2, tmp_path, work) == [True, False]
    assert (
        '"pieces":[[0,'
        in (tmp_path / "resumed/checkpoints/step-00000002/manifest.json").read_text()
    )
    assert_same_state(tmp_path / "resumed", tmp_path / "straight", within=0)
