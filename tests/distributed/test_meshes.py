"""`fsdp` with replicas and tensor parallelism, against one process, on a tiny Llama."""

import shutil
from functools import partial

import pytest
import torch
from support.distributed import Job, run_cases
from support.distributed_scenarios import assert_same_log, assert_same_state
from support.processes import die
from support.training import events, outcome
from torch import nn

import surefoot

transformers = pytest.importorskip("transformers")
KINDS = {"Llama": transformers.LlamaForCausalLM, "Qwen3": transformers.Qwen3ForCausalLM}

LAYOUTS = {
    "shards": {"name": "fsdp"},
    "replicas": {"name": "fsdp", "replicas": 2},
    "tensor": {"name": "fsdp", "tensor": 2},
    "both": {"name": "fsdp", "replicas": 2, "tensor": 2},
}
MOVES = [(old, new) for old in ("replicas", "tensor") for new in LAYOUTS if new != old]


def build(kind="Llama", **changes):
    sizes = {"vocab_size": 37, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4}
    config = KINDS[kind].config_class(**sizes, **heads, tie_word_embeddings=True, **changes)
    return KINDS[kind](config)


def samples(count):
    """Rows with uneven numbers of tokens that count."""
    generator = torch.Generator().manual_seed(count)
    ids = torch.randint(37, (count, 8), generator=generator)
    lengths = torch.randint(2, 9, (count, 1), generator=generator)
    return torch.utils.data.TensorDataset(ids, ids.masked_fill(torch.arange(8) >= lengths, -100))


def by_tokens(model, batch):
    loss = model(input_ids=batch[0], labels=batch[1], use_cache=False).loss
    return surefoot.Loss(loss, weight=(batch[1][:, 1:] != -100).sum())


def train(folder, strategy, steps=4, model=build, loss_fn=by_tokens, **changes):
    options = {"batch_size": 10, "micro_batch_size": 2, "clip_norm": 0.5, "eval_every": 2}
    optimizer = {"name": "AdamW", "lr": 0.01, "eps": 1e-5}
    trainer = surefoot.Trainer(
        folder, model, loss_fn, optimizer=optimizer, strategy=strategy, device="cpu", seed=0,
        progress=False, **options | changes,
    )  # fmt: skip
    return trainer.fit(samples(23), samples(7), steps=steps).step


def spoiled(model, batch, info):
    """One process's share of the second step is not finite."""
    loss = by_tokens(model, batch)
    bad = info.training and info.step == 1 and int(batch[0][0, 0]) % 2
    return surefoot.Loss(loss.value * (torch.nan if bad else 1), weight=loss.weight)


def attention_masks(folder):
    """Which attention weights dropout keeps, in this process's heads and in a whole layer."""
    seen = []

    def loss_fn(model, batch):
        result = model(input_ids=batch[0], labels=batch[1], output_attentions=True)
        seen.append([(result.attentions[0] > 0).flatten().tolist(), torch.rand(3).tolist()])
        return result.loss

    model = partial(build, attention_dropout=0.5, attn_implementation="eager")
    train(folder, LAYOUTS["tensor"], 1, model, loss_fn)
    return seen[0]


def two_layers():
    blocks = [nn.Sequential(nn.Linear(8, 6), nn.Tanh(), nn.Linear(6, 8)) for _ in range(2)]
    return nn.Sequential(*blocks)


def reconstruct(model, batch):
    return (model(batch[0] / 37) - batch[0] / 37).square().mean()


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 12), nn.Linear(6, 8)

    def forward(self, x):
        gate, value = self.up(x).chunk(2, -1)
        return self.down(gate.sigmoid() * value)


def learned_slope():
    return nn.Sequential(nn.Sequential(nn.Linear(8, 6), nn.PReLU(), nn.Linear(6, 8)))


PLAN = {"*.0": "colwise", "*.2": "rowwise"}
VARIANTS = {
    "llama": {},
    "norms of heads": {"model": partial(build, "Qwen3"), "activation_checkpointing": True},
    "skip": {"loss_fn": spoiled},
    "own plan": {"model": two_layers, "loss_fn": reconstruct},
    "fused": {"model": Gated, "loss_fn": reconstruct},
}
PLANS = {"own plan": PLAN, "fused": {"up": "colwise_gather_output", "down": "rowwise_split_input"}}
MATCHES = [("llama", name) for name in LAYOUTS] + [
    ("norms of heads", "tensor"),
    ("skip", "both"),
    ("own plan", "tensor"),
    ("fused", "tensor"),
]
REFUSALS = {
    "needs a multiple of 3 processes, and this job has 4": ({"replicas": 3}, build),
    "does not divide the model's 2 heads (num_key_value_heads)": ({"tensor": 4}, build),
    "needs a plan, and Sequential has none": ({"tensor": 2}, two_layers),
    "does not divide the 6 features of 0.0": ({"tensor": 4, "plan": PLAN}, two_layers),
    "'up', which matches no module": ({"tensor": 2, "plan": {"up": "colwise"}}, two_layers),
    "Did you mean 'colwise'": ({"tensor": 2, "plan": {"0.0": "columnwise"}}, two_layers),
    "only an nn.Linear": ({"tensor": 2, "plan": {"0.1": "colwise"}}, two_layers),
    "several layers in one": ({"tensor": 2, "plan": {"up": "colwise", "down": "rowwise"}}, Gated),
    "lm_head shares its weight": ({"tensor": 2, "plan": {"lm_head": "rowwise"}}, build),
}


def moved(root, old, new):
    folder = root / f"{old} to {new}"
    if torch.distributed.get_rank() == 0:
        shutil.copytree(root / f"half {old}", folder)
    torch.distributed.barrier()
    return train(folder, LAYOUTS[new])


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("meshes")
    alone = {name: partial(train, root / name, "single", **each) for name, each in VARIANTS.items()}
    cases = {"masks": partial(attention_masks, root / "masks")}
    split = LAYOUTS["tensor"] | {"plan": PLAN}
    cases["unlisted"] = partial(train, root / "unlisted", split, 4, learned_slope, reconstruct)
    for variant, layout in MATCHES:
        strategy = LAYOUTS[layout] | {"plan": PLANS.get(variant)}
        name = f"{variant} on {layout}"
        cases[name] = partial(train, root / name, strategy, **VARIANTS[variant])
    for old, new in MOVES:
        cases[f"half {old}"] = partial(train, root / f"half {old}", LAYOUTS[old], 2)
        cases[f"{old} to {new}"] = partial(moved, root, old, new)
    for words, (options, model) in REFUSALS.items():
        cases[words] = partial(train, root / "refused", {"name": "fsdp", **options}, model=model)
    return root, run_cases(1, root, alone) | run_cases(4, root, cases)


@pytest.mark.parametrize(("variant", "layout"), MATCHES)
def test_a_mesh_matches_one_process(runs, variant, layout):
    root, results = runs
    name = f"{variant} on {layout}"
    assert results[name] == [4] * 4
    assert_same_state(root / name, root / variant)
    assert_same_log(root / name, root / variant)
    assert len(events(root / name, "skip")) == (variant == "skip")


@pytest.mark.parametrize(("old", "new"), MOVES)
def test_a_checkpoint_resumes_on_another_mesh(runs, old, new):
    root, results = runs
    assert results[f"{old} to {new}"] == [4] * 4
    assert_same_state(root / f"{old} to {new}", root / "llama")
    assert [event["level"] for event in events(root / f"{old} to {new}", "resume")] == [2]


def test_split_heads_get_masks_of_their_own_and_whole_layers_the_same(runs):
    (first_mask, first_draw), (second_mask, second_draw), *_ = runs[1]["masks"]
    assert first_mask != second_mask
    assert first_draw == second_draw


@pytest.mark.parametrize("words", REFUSALS)
def test_a_mesh_that_does_not_fit_is_refused_on_every_process(runs, words):
    root, results = runs
    assert all(r["error"] == "SurefootError" and words in r["message"] for r in results[words])
    assert not (root / "refused").exists()


def test_a_parameter_that_gets_only_a_part_of_its_gradient_is_named(runs):
    assert all("gradient of 0.1.weight differs" in each["message"] for each in runs[1]["unlisted"])


class KillsOnce:
    def __init__(self, marker):
        self.marker = marker

    def after_step(self, trainer, values):
        if trainer.step == 4 and not self.marker.exists():
            torch.distributed.barrier()
            die()


@pytest.mark.parametrize("layout", ["replicas", "tensor"])
@pytest.mark.slow
def test_with_dropout_a_killed_mesh_resumes_to_the_same_bits(tmp_path, layout):
    def job(name):
        model, callback = partial(build, attention_dropout=0.3), KillsOnce(tmp_path / "spared")
        options = {"save_every": 2, "background_save": False, "activation_checkpointing": True}
        return train(tmp_path / name, LAYOUTS[layout], 5, model, callbacks=[callback], **options)

    assert Job(4, tmp_path, lambda rank: job("killed")).wait() == [-9] * 4
    (tmp_path / "spared").touch()
    results = run_cases(4, tmp_path, {name: partial(job, name) for name in ("killed", "straight")})
    assert results == {"killed": [5] * 4, "straight": [5] * 4}
    assert [event["level"] for event in events(tmp_path / "killed", "resume")] == [1]
    assert outcome(tmp_path / "killed") == outcome(tmp_path / "straight")
