"""What users can name or type, as text, and whether today's is compatible with a release's.

Run it once for each release, with the code that is released:

    PYTHONPATH=tests python -m released.surface

A line is `owner | item | fact | fact ...`. An owner is a function, class, command or recipe. An
item is one of its arguments, flags or settings, or `-` for the owner itself.
"""

import argparse
import contextlib
import dataclasses
import inspect
import io
import re
from functools import cached_property
from pathlib import Path
from unittest import mock

import surefoot
from surefoot import toolkit
from surefoot.cli import main as command
from surefoot.recipes import files

LISTS = Path(__file__).with_name("lists")
SEPARATOR = " | "
REQUIRED = "required"
_PROTOCOLS = ("__call__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__")


def line(owner, item, *facts):
    return SEPARATOR.join([owner, item, *facts])


def breaks(released, today):
    """Each way in which code or a command that suited the `released` lines could fail `today`."""
    old, new = _parsed(released), _parsed(today)
    problems = []
    for key, facts in old.items():
        if key not in new:
            problems.append(f"{line(*key)}: is gone")
        elif lost := facts - new[key] - {REQUIRED}:
            problems.append(f"{line(*key)}: no longer has {', '.join(sorted(lost))}")
    owners = {owner for owner, _ in old}
    for key, facts in new.items():
        gained = facts - old.get(key, set()) if key[0] in owners else ()
        for fact in sorted(gained):
            if fact in (REQUIRED, "frozen") or fact.startswith("position "):
                problems.append(f"{line(*key)}: has gained {fact}")
    return problems


def _parsed(lines):
    rows = (each.split(SEPARATOR) for each in lines)
    return {(owner, item): set(facts) for owner, item, *facts in rows}


# Python


def describe_arguments(owner, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, each in enumerate(parameters, 1):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield line(owner, "*" if each.kind == each.VAR_POSITIONAL else "**", "any number")
            continue
        facts = [] if each.kind == each.KEYWORD_ONLY else [f"position {position}"]
        facts += [] if each.kind == each.POSITIONAL_ONLY else ["by name"]
        facts += [REQUIRED] if each.default is each.empty else _default(each.default)
        yield line(owner, each.name, *facts)


def _default(value):
    """A fact for each part of a record or a table, so that it may gain parts."""
    parts = dataclasses.asdict(value) if dataclasses.is_dataclass(value) else value
    if isinstance(parts, dict) and parts:
        return [f"default with {key}={part!r}" for key, part in parts.items()]
    return [f"default {value!r}"]


def describe_value(name, value):
    if inspect.isfunction(value) or inspect.ismethod(value):
        yield line(name, "-", "function")
        yield from describe_arguments(name, value)
    elif not isinstance(value, type):
        yield line(name, "-", "value")
    elif issubclass(value, BaseException):
        yield line(name, "-", *(f"is a {base.__name__}" for base in value.__mro__[1:-1]))
    else:
        yield from _describe_class(name, value)


def _describe_class(name, kind):
    is_record = dataclasses.is_dataclass(kind)
    frozen = is_record and kind.__dataclass_params__.frozen
    yield line(name, "-", "class", *["dataclass"] * is_record, *["frozen"] * frozen)
    yield from describe_arguments(name, kind)
    fields = {field.name for field in dataclasses.fields(kind)} if is_record else set()
    for key in sorted(fields.union(dir(kind))):
        if key.startswith("_") and key not in _PROTOCOLS:
            continue
        member = getattr(kind, key, None)
        if key in fields or isinstance(member, property | cached_property):
            yield line(name, f".{key}", "attribute", *["field"] * (key in fields))
        elif key in _PROTOCOLS:
            yield line(name, f".{key}", "method")
        elif inspect.isfunction(member) or inspect.ismethod(member):
            yield from describe_value(f"{name}.{key}", member)


def python_names():
    shown = ("Column", "Classes", "read_rows", "read_splits")  # the rest is in no user doc
    for module, names in ((surefoot, surefoot.__all__), (toolkit, toolkit.__all__), (files, shown)):
        for name in names:
            yield from describe_value(f"{module.__name__}.{name}", getattr(module, name))


# Commands


def describe_parser(owner, parser):
    yield line(owner, "-", "command")
    positions = [action for action in parser._actions if not action.option_strings]
    for action in parser._actions:
        if "--help" in action.option_strings:
            continue
        facts = [f"takes {1 if action.nargs is None else action.nargs}"]
        facts += [f"as {action.type.__name__}"] if action.type else []
        facts += ["repeats"] if isinstance(action, argparse._AppendAction) else []
        facts += [] if action.const is None else [f"means {action.const!r}"]
        facts += [f"accepts {choice!r}" for choice in action.choices or ()]
        # Versions of Python disagree on whether an argument of any length counts as required.
        needed = action.required and action.nargs not in ("*", argparse.REMAINDER)
        facts += [REQUIRED if needed else f"default {action.default!r}"]
        for name in action.option_strings or [f"argument {positions.index(action) + 1}"]:
            yield line(owner, name, *facts)


def help_text(*words):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
        command([*words, "--help"])
    return out.getvalue()


def listed(heading, text):
    """The names in the indented list under a heading of a help text."""
    return re.findall(r"^  (\S+)", text.split(f"\n{heading}:\n")[1].split("\n\n")[0], re.M)


def commands():
    for name in listed("commands", help_text()):
        # Asking for help is the public way to make a command build its parser.
        with mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help:
            help_text(name)
        yield from describe_parser(f"surefoot {name}", print_help.call_args.args[0])


# Recipes


def describe_settings(owner, text):
    """From the lines `  key=default  What it means. One of: a, b.`, which may be wrapped."""
    yield line(owner, "-", "recipe")
    for key, default, meaning in re.findall(
        r"^  ([\w.]+)=(.*?)((?:  .*)?(?:\n   .*)*)$", text, re.M
    ):
        choices = re.search(r"One of: (.*)\.$", " ".join(meaning.split()))
        facts = [REQUIRED if default == "(required)" else f"default {default}"]
        facts += [f"accepts {each}" for each in choices[1].split(", ")] if choices else []
        yield line(owner, key, *facts)


def recipe_settings():
    for name in listed("recipes", help_text("train")):
        yield from describe_settings(f"train {name}", help_text("train", name))


PARTS = {"python": python_names, "commands": commands, "recipes": recipe_settings}


def main():
    release = LISTS / surefoot.__version__
    release.mkdir(parents=True)
    for part, describe in PARTS.items():
        (release / f"{part}.txt").write_text("".join(f"{each}\n" for each in describe()))


if __name__ == "__main__":
    main()
