"""The public API is `surefoot.__all__`. A released signature may only gain keywords."""

import gc
import inspect
from pathlib import Path

import pytest

import surefoot

PINNED = Path(__file__).with_name("api.txt")


def signature(function):
    """Names, kinds and defaults, without annotations."""
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return str(found.replace(parameters=bare, return_annotation=found.empty))


def describe():
    for name in surefoot.__all__:
        value = getattr(surefoot, name)
        if isinstance(value, type) and issubclass(value, BaseException):
            yield f"{name} < {value.__base__.__name__}"
            continue
        yield name + signature(value)
        for key, member in vars(value).items() if isinstance(value, type) else ():
            if not key.startswith("_") and isinstance(member, property):
                yield f"{name}.{key}"
            elif not key.startswith("_") and inspect.isfunction(member):
                yield f"{name}.{key}{signature(member)}"


def test_signatures_are_the_pinned_ones():
    assert list(describe()) == PINNED.read_text().splitlines()


def test_every_public_name_is_documented():
    manual = "".join(page.read_text("utf-8") for page in PINNED.parents[1].glob("docs/*.md"))
    assert [name for name in surefoot.__all__ if name not in manual] == []


@pytest.mark.parametrize("collecting", [True, False])
def test_loading_a_name_leaves_the_garbage_collector_as_it_was(monkeypatch, collecting):
    monkeypatch.delitem(vars(surefoot), "status", raising=False)
    (gc.enable if collecting else gc.disable)()
    try:
        assert callable(surefoot.status)
        assert gc.isenabled() == collecting
    finally:
        gc.enable()
