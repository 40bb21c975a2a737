"""Train one swarm with 8-bit gradients and one without, on loopback, and compare their losses.

    python scripts/swarm_compression.py --data shakespeare.txt

Each has two peers, with the same keys and so the same order of samples. The exit status is 1 if
the compressed swarm's validation loss ends over 3% above the other's.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

import torch._dynamo  # noqa: F401  (imported once, not in every peer)

import surefoot.recipes.lm.train  # noqa: F401
from surefoot.cli import main as command
from surefoot.folder.folder import RunFolder
from surefoot.strategies.swarm.helpers import load_hivemind
from surefoot.strategies.swarm.identity import Identity

MODEL = "objective=masked width=64 embedding_width=32 context=32 lr=0.01 batch_size=32"
SWARM = "strategy=swarm strategy.min_peers=2 progress=false sample_tokens=0 eval_every=50"


def start(folder, key, compression, words):
    own = [f"strategy.identity={key}", f"strategy.compression={compression}"]
    argv = ["train", "lm", "--out", str(folder), *MODEL.split(), *SWARM.split(), *own, *words]
    peer = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(command(argv)))
    peer.start()
    return peer


def address(folder, peer):
    while peer.is_alive():
        if (folder / "events.jsonl").exists():
            for event in RunFolder(folder).events.read():
                if event["event"] == "swarm":
                    return event["addresses"][0]
        time.sleep(0.5)
    sys.exit("The first peer ended before it had an address.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", help="a text; by default Python's own documentation")
    parser.add_argument("--steps", type=int, default=400)
    options = parser.parse_args()
    words = [f"steps={options.steps}", *(["--data", options.data] if options.data else [])]
    load_hivemind()
    losses, peers = {}, []
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        keys = [Identity.of(RunFolder(root / "none"), root / f"{name}.key").path for name in "ab"]
        try:
            for kind in ("none", "8bit"):
                peers.append(start(root / kind, keys[0], kind, words))
                joining = f"strategy.peers={address(root / kind, peers[-1])}"
                peers.append(start(root / f"{kind}-b", keys[1], kind, [*words, joining]))
            for peer in peers:
                peer.join()
        finally:
            for peer in peers:
                peer.kill()
        if any(peer.exitcode for peer in peers):
            sys.exit("A peer failed.")
        for kind, most in (("none", 1e-3), ("8bit", 3e-2)):
            lines = list(RunFolder(root / kind).metrics.read())
            valid = {line["step"]: line["valid/loss"] for line in lines if "valid/loss" in line}
            losses[kind] = valid[options.steps]
            drifted = sum(line.get("swarm/drift", 0) > most for line in lines)
            shown = ", ".join(f"{loss:.3f} at step {step}" for step, loss in valid.items())
            print(f"{kind}: validation loss {shown}; weights averaged {drifted} times for drift")
    excess = losses["8bit"] / losses["none"] - 1
    print(f"With 8 bits, the loss ends {excess:+.1%} from the uncompressed swarm's.")
    return int(excess > 0.03)


if __name__ == "__main__":
    sys.exit(main())
