"""Each recipe trains on a GPU, and predicts there from its checkpoint."""

import importlib
import shutil
from pathlib import Path

import pytest
from released.jobs import JOBS
from support.command import surefoot
from support.gpus import SIMULATED, needs, packages

from surefoot.folder.folder import RunFolder

pytestmark = needs(1)

INPUTS = Path(__file__).parents[1] / "fixtures/release-0.2.0/inputs"
TINY = "width=8 heads=1 layers=1"
RECIPES = {
    "lm": f"--data inputs/text.txt {TINY} context=8 valid_tokens=32 sample_tokens=2",
    "lm pretrained": "--data inputs/text.txt model=inputs/gpt2 context=8 valid_tokens=32 "
    "sample_tokens=2",
    "molecule": f"--data inputs/molecules.smi {TINY} max_tokens=12",
    "protein": "--data inputs/peptides.csv model=scratch max_length=12 scratch.width=4 "
    "scratch.heads=1 scratch.layers=1",
    "speech": f"--data inputs/speech {TINY} mel_bins=8",
    "weak-to-strong": "--data inputs/reviews.csv weak.model=inputs/gpt2 strong.model=inputs/gpt2",
}
EXTRAS = {
    "lm pretrained": ["transformers>=5"],
    "molecule": ["rdkit", "torchmetrics", "pyarrow"],
    "protein": ["transformers>=5", "torchmetrics", "pyarrow"],
    "speech": ["transformers>=5", "soundfile", "jiwer", "scipy"],
    "weak-to-strong": ["transformers>=5", "pyarrow"],
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=packages(*EXTRAS.get(name, ()))) for name in RECIPES]
)
def test_it_trains_and_predicts(tmp_path, monkeypatch, name):
    recipe = name.split()[0]
    # With real GPUs an import may start CUDA, which no later fork of this process could then use.
    for module in JOBS[recipe].preload if SIMULATED else ():
        importlib.import_module(module)
    shutil.copytree(INPUTS, tmp_path / "inputs")
    monkeypatch.chdir(tmp_path)
    words = f"{RECIPES[name]} batch_size=4 steps=2 progress=false deterministic=true"
    surefoot("train", recipe, "--out", "run", *words.split()).ok()
    runs = [path.parent for path in tmp_path.rglob("run.json")]
    assert runs and all("cuda (" in str(RunFolder(run).read_info()) for run in runs)
    assert surefoot("predict", "run", *JOBS[recipe].predict).rows()
