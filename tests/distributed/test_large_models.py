"""What keeps a process from holding the whole model: a sharded build, `init_from`, and bf16."""

from functools import partial

import pytest
import torch
from support.distributed import run_cases
from support.distributed_scenarios import assert_same_state
from torch import nn

import surefoot

transformers = pytest.importorskip("transformers")
Llama, GPT2 = transformers.LlamaForCausalLM, transformers.GPT2LMHeadModel

SHARDED = {"name": "fsdp", "build": "sharded"}
IDS = torch.randint(37, (8, 6), generator=torch.Generator().manual_seed(0))


def llama(**changes):
    sizes = {"vocab_size": 37, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    return Llama(Llama.config_class(**sizes, num_attention_heads=4, **changes))


def language_loss(model, ids):
    return model(input_ids=ids, labels=ids, use_cache=False).loss


def trainer(folder, model=llama, strategy=SHARDED, loss_fn=language_loss, **options):
    options |= {"device": "cpu", "seed": 0, "batch_size": 4, "keep_every": 1, "progress": False}
    return surefoot.Trainer(folder, model, loss_fn, strategy=strategy, optimizer="SGD", **options)


def fit(folder, *arguments, **options):
    return trainer(folder, *arguments, **options).fit(IDS, steps=1).step


def same_weights(found, expected):
    return found.keys() == expected.keys() and all(found[k].equal(expected[k]) for k in expected)


class Own(nn.Module):
    """Its `init_weights` notes how many parameters have memory."""

    held = ()

    def __init__(self, forgets=None):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(6, 6)) for _ in range(3))
        self.register_buffer("scale", torch.ones(6), persistent=False)
        self.register_buffer("mask", torch.ones(6, dtype=torch.bool), persistent=False)
        self.forgets = forgets

    def init_weights(self):
        Own.held += (sum(not parameter.is_meta for parameter in self.parameters()),)
        for name, tensor in (*self.named_parameters(), *self.named_buffers()):
            if name != self.forgets:
                tensor.uniform_(2, 3) if name.endswith("weight") else tensor.fill_(1)

    def forward(self, x):
        for block in self.blocks:
            x = block(x.float())
        return x * self.scale * self.mask


class Seeds(Own):
    def init_weights(self):
        torch.manual_seed(0)
        super().init_weights()


def mean_output(model, ids):
    return model(ids).float().mean()


class Norms(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.seen = nn.LayerNorm(6), set()
        layers = (nn.Linear(6, 6), nn.BatchNorm1d(6), nn.PReLU()), (nn.Linear(6, 6), nn.RMSNorm(6))
        self.blocks = nn.Sequential(*(nn.Sequential(*each) for each in layers))
        self.blocks[0][0].register_forward_hook(lambda m, *_: self.seen.add(str(m.weight.dtype)))

    def forward(self, x):
        return self.blocks(self.first(x.float()))


def in_bf16(folder, strategy):
    made = trainer(folder, Norms, strategy, mean_output, precision="bf16", micro_batch_size=2)
    made.fit(IDS, steps=2)
    return [*made.model.seen, *{str(p.dtype) for p in made.model.parameters()}]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("large")
    llama().to(torch.bfloat16).save_pretrained(root / "pretrained", max_shard_size="4KB")
    results = run_cases(1, root, {"1": partial(fit, root / "1")})
    two = {
        "2": partial(fit, root / "2"),
        "one unit": partial(fit, root / "one unit", llama, SHARDED | {"blocks": False}),
        "bf16": partial(in_bf16, root / "bf16", "fsdp"),
        "bf16 whole": partial(in_bf16, root / "bf16 whole", "ddp"),
    }
    split = SHARDED | {"tensor": 2}
    four = {
        "tensor": partial(fit, root / "tensor", llama, split),
        "replicas": partial(fit, root / "replicas", llama, SHARDED | {"replicas": 2}),
        "files": partial(fit, root / "files", llama, split, init_from=root / "pretrained"),
        "run": partial(fit, root / "run", llama, split, init_from=root / "2"),
    }
    return root, results | run_cases(2, root, two) | run_cases(4, root, four)


@pytest.mark.parametrize("layout", ["2", "one unit", "tensor", "replicas"])
def test_a_sharded_build_gives_the_same_weights_on_any_layout(runs, layout):
    root, results = runs
    assert set(results[layout]) == {1}
    assert same_weights(*(surefoot.load_weights(root / name, 0) for name in (layout, "1")))
    assert_same_state(root / layout, root / "1")


def test_a_sharded_build_computes_what_an_ordinary_model_does_with_its_weights(tmp_path):
    built = trainer(tmp_path, partial(llama, tie_word_embeddings=True))
    logits = torch.stack(built.predict(IDS))
    ordinary = llama(tie_word_embeddings=True)
    ordinary.load_state_dict(built.model.state_dict())
    torch.testing.assert_close(logits, ordinary(IDS).logits)  # with the unsaved rotary buffers
    assert built.model.lm_head.weight is built.model.model.embed_tokens.weight


def test_a_parent_modules_initialisation_of_its_children_is_kept(tmp_path):
    config = GPT2.config_class(vocab_size=37, n_embd=64, n_layer=2, n_head=2, n_positions=8)
    built = trainer(tmp_path, lambda: GPT2(config))
    first, second = (block.mlp for block in built.model.transformer.h)
    assert float(first.c_fc.weight.detach().std()) == pytest.approx(0.02, rel=0.05)
    assert float(first.c_proj.weight.detach().std()) == pytest.approx(0.02 / 2, rel=0.05)
    assert not first.c_fc.weight.equal(second.c_fc.weight)


def test_a_models_own_init_weights_sees_one_block_at_a_time(tmp_path):
    Own.held = ()
    built = trainer(tmp_path, Own, loss_fn=mean_output)
    assert sorted(Own.held) == [0, 2, 2, 2]
    assert all(block[0].weight.min() >= 2 for block in built.model.blocks)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        *((partial(Own, name), f"leaves {name} unset") for name in ("blocks.1.0.bias", "scale")),
        (partial(Own, "mask"), "leaves mask unset"),
        (partial(nn.Linear, 6, 6), r"a method init_weights\(\)"),
        (Seeds, "blocks.0 and blocks.1 the same weights"),
        (Own(), "Give the Trainer a function"),
    ],
)
def test_a_model_that_cannot_say_how_it_begins_is_refused(tmp_path, model, words):
    with pytest.raises(surefoot.SurefootError, match=words):
        fit(tmp_path / "run", model, loss_fn=mean_output)
    assert not (tmp_path / "run").exists()


def test_init_from_fills_a_mesh_from_files_or_from_a_run(runs):
    root, results = runs
    assert results["files"] == results["run"] == [1] * 4
    pretrained = Llama.from_pretrained(root / "pretrained", dtype=torch.float32).state_dict()
    assert same_weights(surefoot.load_weights(root / "files", 0), pretrained)
    trained = surefoot.load_weights(root / "2")
    assert same_weights(surefoot.load_weights(root / "run", 0), trained)


def test_init_from_says_what_it_left_and_does_not_undo_a_resume(runs, tmp_path, caplog):
    def classifier():
        return transformers.LlamaForSequenceClassification(llama(pad_token_id=0).config)

    def make():
        source = runs[0] / "pretrained"
        return trainer(tmp_path, classifier, "single", loss, init_from=source)

    def loss(model, ids):
        return model(ids).logits.mean()

    first = make()
    assert "1 missing: score.weight" in caplog.text and "1 unused: lm_head.weight" in caplog.text
    pretrained = Llama.from_pretrained(runs[0] / "pretrained", dtype=torch.float32)
    assert same_weights(first.model.model.state_dict(), pretrained.model.state_dict())
    first.fit(IDS, steps=2)
    again = make()
    again.fit(IDS, steps=2)
    assert same_weights(again.model.state_dict(), first.model.state_dict())


def test_other_first_weights_are_refused_and_none_are_needed_to_resume(runs, tmp_path):
    fit(tmp_path, llama, "single", init_from=runs[0] / "pretrained")
    assert trainer(tmp_path, llama, "single").fit(IDS, steps=2).step == 2
    assert fit(tmp_path, llama, "single", init_from=runs[0] / "pretrained") == 2
    with pytest.raises(surefoot.SurefootError, match="init_from was"):
        fit(tmp_path, llama, "single", init_from=runs[0] / "1")


def test_two_weights_are_not_loaded_into_one_tied_tensor(runs, tmp_path):
    with pytest.raises(surefoot.SurefootError, match="are one tensor in the model"):
        fit(tmp_path, partial(llama, tie_word_embeddings=True), init_from=runs[0] / "pretrained")


def test_bf16_gathers_in_bf16_and_keeps_fp32_shards(runs):
    root, results = runs
    assert results["bf16"] == [["torch.bfloat16", "torch.float32"]] * 2
    assert_same_state(root / "bf16", root / "bf16 whole", within=2e-2)
