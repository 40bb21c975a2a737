"""A swarm of the lm recipe on a tokenised corpus."""

import re
import shlex

import pytest
from support.command import surefoot
from support.corpora import documents, make_tokenizer, write_jsonl
from support.swarms import TINY, distance, printed

pytestmark = pytest.mark.xdist_group("swarm")


def test_peers_share_a_mix_and_must_share_its_tokenizer(peers, tmp_path):
    pytest.importorskip("transformers")
    file = write_jsonl(tmp_path / "text.jsonl", documents(100))
    for folder, size in {"data/web": 300, "data/code": 300, "other/web": 280}.items():
        tokenizer = make_tokenizer(tmp_path / f"tokenizer{size}", size)
        surefoot("tokenize", file, "--tokenizer", tokenizer, "--out", tmp_path / folder).ok()
    data, mix = ("--data", tmp_path / "data"), ("mix.web=0.7", "mix.code=0.3")
    settings = (*TINY, *mix, "steps=3", "strategy=swarm", "strategy.min_peers=2")
    first = peers.command("train", "lm", "--out", tmp_path / "a", *data, *settings)
    line = peers.until(lambda: re.search(r"surefoot (train lm .*)\n", printed(first)))[1]

    def joining(name, *words):
        return peers.command(*shlex.split(line), "--out", tmp_path / name, *words)

    (tmp_path / "other/code").symlink_to(tmp_path / "other/web")
    assert "tokenizer_hash" in joining("b", "--data", tmp_path / "other").end().refused()
    for peer in (joining("b", *data), first):
        assert "Validation loss after 3 steps" in peer.end().ok().out
    assert distance(tmp_path / "a", tmp_path / "b") < 1e-3
