"""Settings from the command line and from files: their types, their layers, their errors."""

import json

import pytest
from pydantic import Field

from surefoot import SurefootError
from surefoot.recipes import RECIPES, load
from surefoot.recipes.listing import listing
from surefoot.recipes.lm.settings import Settings
from surefoot.recipes.resolve import resolve
from surefoot.recipes.settings import CommonSettings, Section
from surefoot.recipes.sources import read_assignments, read_config


class Noise(Section):
    masks: int = 2
    share: float = 0.1


class Nested(CommonSettings):
    epochs: int | None = 3
    noise: Noise = Noise(masks=5)
    losses: tuple[str, ...] = Field(default=("a",))


def given(*words, kind=Settings):
    return resolve(kind, [read_assignments(words)])


def from_file(tmp_path, name, content, *words):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return resolve(Settings, [read_config(path), read_assignments(words)])


@pytest.mark.parametrize(
    ("word", "value"),
    [
        ("lr=1e-3", 0.001),
        ("steps=1e3", 1000),
        ("steps=10_000", 10_000),
        ("seed=010", 10),
        ("save_every=100", 100),
        ("save_every=10min", "10min"),
        ("eval_every=epoch", "epoch"),
        ("max_time=1:30:00", "1:30:00"),
        ("clip_norm=none", None),
        ("compile=True", True),
        ("objective=Masked", "masked"),
        ("prompt=1e3", "1e3"),
        ("prompt=[MASK] a=b, c: d", "[MASK] a=b, c: d"),
        ("text_column=2", 2),
        ("strategy=ddp", {"name": "ddp"}),
        ("scheduler=none", None),
        ("trackers=csv,tensorboard", ({"name": "csv"}, {"name": "tensorboard"})),
        ("trackers=[{name: wandb, project: x}]", ({"name": "wandb", "project": "x"},)),
    ],
)
def test_a_word_is_read_by_the_type_of_its_setting(word, value):
    found = getattr(given(word), word.partition("=")[0])
    assert found == value and type(found) is type(value)


def test_arguments_join_the_default_choice_and_leave_with_it():
    assert given("optimizer.betas=(0.8,0.9)", "optimizer.eps=1e-6").optimizer == {
        "name": "AdamW",
        "betas": [0.8, 0.9],
        "weight_decay": 0.1,
        "eps": 1e-6,
    }
    sgd = {"name": "SGD", "momentum": 0.9, "nesterov": True}
    assert (
        given("optimizer.momentum=.9", "optimizer=SGD", "optimizer.nesterov=true").optimizer == sgd
    )
    swarm = given("strategy.name=swarm", "strategy.peers=/ip4/a,/ip4/b").strategy
    assert swarm == {"name": "swarm", "peers": ["/ip4/a", "/ip4/b"]}


def test_a_section_keeps_the_recipes_other_defaults():
    settings = given("noise.share=0.3", "losses=b,c", kind=Nested)
    assert (settings.noise, settings.losses) == (Noise(masks=5, share=0.3), ("b", "c"))
    with pytest.raises(SurefootError, match=r"Did you mean 'noise\.masks'"):
        given("noise.mask=1", kind=Nested)
    assert "noise.masks=5" in listing(Nested)


def test_steps_and_epochs_replace_each_other(tmp_path):
    assert (given("epochs=2").steps, given("steps=2", kind=Nested).epochs) == (None, None)
    settings = from_file(tmp_path, "a.toml", "epochs = 3", "steps=5")
    assert (settings.steps, settings.epochs) == (5, None)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("stpes=3", "Did you mean 'steps'"),
        ("learning_rate=3", "Did you mean 'lr'"),
        ("data=a.txt", "--data"),
        ("objective=maskd", "Did you mean 'masked'"),
        ("eval_every=epoh", "Did you mean 'epoch'"),
        ("steps=ten", "steps=ten is not valid"),
        ("steps=1.5", "steps=1.5 is not valid"),
        ("lr=0", "greater than 0"),
        ("lr=nan", "finite"),
        ("lr=0,001", "lr=0,001 is not valid"),
        ("lr.peak=3", "lr="),
        ("steps=3 epochs=2", "not both"),
        ("optimizer.lr=0.1", "lr=0.1"),
        ("optimizer.betas=[1,", "Cannot read optimizer.betas"),
        ("width=20", "twice heads=4"),
        ("model=gpt2 layers=3", "layers is fixed by model=gpt2"),
        ("steps", "key=value"),
    ],
)
def test_a_mistake_is_named_with_its_fix(words, message):
    with pytest.raises(SurefootError) as error:
        given(*words.split())
    assert message in str(error.value)


TOML = 'lr = 1e-3\nprompt = "no, café"\n[optimizer]\nname = "Adam"\neps = 1e-6\nbetas = [0.5, 0.9]'
YAML = "lr: 1e-3\nprompt: no, café\noptimizer:\n  name: Adam\n  eps: 1e-6\n  betas: [0.5, 0.9]\n"
DOTTED = (
    "lr: 0.001\nprompt: 'no, café'\noptimizer: Adam\noptimizer.eps: 1E-6\noptimizer.betas: .5,.9"
)
VALUES = {
    "lr": 0.001,
    "prompt": "no, café",
    "optimizer": {"name": "Adam", "eps": 1e-6, "betas": [0.5, 0.9]},
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    ("name", "text"),
    [("a.toml", TOML), ("a.YAML", YAML), ("a.yml", DOTTED), ("a.json", json.dumps(VALUES))],
)
def test_every_form_of_file_gives_the_same_settings(tmp_path, name, text, encoding):
    content = text.replace("\n", "\r\n").encode(encoding)
    assert from_file(tmp_path, name, content) == Settings(**VALUES)


def test_the_command_line_changes_one_argument_of_a_file(tmp_path):
    settings = from_file(tmp_path, "a.yaml", YAML, "optimizer.eps=1e-3")
    assert settings.optimizer == VALUES["optimizer"] | {"eps": 1e-3}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.toml", "stepz = 3", "'stepz' in .*a.toml. Did you mean 'steps'"),
        ("a.toml", "steps = true", "steps=true in .*a.toml is not valid"),
        ("a.toml", "\nsteps =\u00a03", "Line 2 has a non-breaking space"),
        ("a.toml", " \n", "is empty"),
        ("a.yaml", "lr: 1\nlr: 2", "lr is given twice"),
        ("a.yaml", "optimizer:\n\tname: SGD", "Line 2 has a tab"),
        ("a.yaml", "steps=3", "settings by name"),
        ("a.yaml", "optimizer: &a {name: SGD, again: *a}", "contains itself"),
        ("a.yaml", "lr: !!python/object/apply:os.getpid []", "constructor"),
        ("a.ini", "steps = 3", "ends in .toml"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, name, text, message):
    with pytest.raises(SurefootError, match=message):
        from_file(tmp_path, name, text)


def test_only_what_decides_the_result_is_compared_on_resume():
    free = "steps=7 workers=2 save_every=3 micro_batch_size=2 strategy=ddp max_time=1h prompt=a"
    assert given(*free.split(), "scheduler.total=9").config() == given().config()
    for word in ("lr=0.1", "seed=1", "batch_size=2", "context=8", "precision=bf16", "clip_norm=2"):
        assert given(word).config() != given().config()


def test_stored_settings_are_strict_json_and_read_back():
    settings = given("clip_norm_type=inf", "trackers=csv", "epochs=2")
    stored = json.dumps(settings.as_json(), allow_nan=False)
    assert Settings.model_validate(json.loads(stored)) == settings


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_default_in_the_help_can_be_typed_back(recipe):
    kind = load(recipe, "settings").Settings
    heads = [line.split()[0] for line in listing(kind).splitlines() if line[2] != " "]
    words = [head for head in heads if "=" in head]
    assert {"steps", "epochs", "seed", "save_every", "batch_size", "strategy"} <= {
        word.partition("=")[0] for word in words
    }
    assert given(*words, kind=kind).as_json() == kind().as_json()
