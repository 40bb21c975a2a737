"""Conversations, from the usual forms of a fine-tuning file."""

import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from surefoot.errors import SurefootError
from surefoot.recipes import files
from surefoot.recipes.files.columns import EVERY_OTHER, others
from surefoot.recipes.files.corpus import holds_records
from surefoot.recipes.files.read import peek
from surefoot.recipes.files.rows import shown
from surefoot.recipes.files.unread import check_unread
from surefoot.recipes.lm.settings import Settings

Message = dict[str, Any]

_NAMES = {
    "messages": ("conversations", "conversation"),
    "instruction": ("question", "query", "problem"),
    "prompt": (),
    "input": ("context",),
    "answer": ("completion", "output", "response"),
    "system": ("system_prompt",),
    "tools": (),
    "text": (),
    "label": ("kto_tag",),
}
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_ADVICE = "Name the columns with prompt_column= and answer_column=, or one with text_column="


def columns_of(file: Path, settings: Settings, *, answered: bool = True) -> list[files.Column]:
    """The columns that make the file's conversations. Empty if it holds running text."""
    if settings.form == "text" or settings.text_column is not None or not holds_records(file):
        return []
    chosen = {"prompt": settings.prompt_column, "answer": settings.answer_column}
    known = [
        files.Column(role, names, "raw", required=False, override=chosen.get(role))
        for role, names in _NAMES.items()
    ]
    rows = peek(file, known)
    roles = {role for row in rows for role, value in row.values.items() if value is not None}
    named = {role for role, choice in chosen.items() if choice is not None}
    if answered and (lacking := named - roles):
        role = lacking.pop()
        raise SurefootError(f"{file} has no column {chosen[role]!r}. Check {role}_column.")
    if "messages" in roles and not named:
        roles &= {"messages", "label"}
    elif roles & {"instruction", "prompt", "input"} and ("answer" in roles or not answered):
        # Beside an instruction, `prompt` is the same words in some template.
        roles -= {"messages", "text", "instruction" if "prompt" in named else ""}
        roles -= {"prompt"} if "instruction" in roles else set()
        roles.add("input")
    elif named and answered:
        raise SurefootError(f"{file}: give both prompt_column=NAME and answer_column=NAME.")
    else:
        return []
    verdicts = {str(row.values.get("label")).lower() for row in rows}
    unused = set() if answered and verdicts <= {"true", "false", "none", ""} else {"label"}
    # The first rows may lack these, and later ones have them.
    columns = [
        column for column in known if column.role in {*roles, "system", "tools", "label"} - unused
    ]
    if answered:
        check_unread(_without_copies(peek(file, columns, whole=True)), None if named else _ADVICE)
    return columns


def _without_copies(rows: list[files.Row]) -> list[files.Row]:
    """Many files also hold each example written out in some template, which adds nothing."""
    for row in rows:
        texts = _questions(row)
        for name, value in others(row).items():
            if name.lower() in ("text", "prompt") and any(text in str(value) for text in texts):
                del row.values[EVERY_OTHER.role + name]
    return rows


def _questions(row: files.Row) -> list[str]:
    """What a copy must hold. The answer proves nothing, as a passage to read holds that too."""
    asked = map(row.values.get, ("instruction", "prompt", "input"))
    try:
        turns = _turns(
            _decoded(row.values.get("messages")) or next(filter(None, asked), []), "user"
        )
    except ValueError:
        return []
    return [text for turn in turns if turn["role"] == "user" and (text := turn["content"].strip())]


def is_completion(columns: Collection[files.Column]) -> bool:
    """Whether an answer goes on from its prompt, and needs nothing to set it apart."""
    return any(column.role == "prompt" for column in columns)


def messages_of(row: files.Row) -> tuple[list[Message], int]:
    """The row's messages, and the first that may be learned. Raises ValueError with the fault."""
    cells = {role: value for role, value in row.values.items() if value is not None}
    if str(cells.get("label")).lower() == "false":  # as in preference data
        raise ValueError("its label is false, so its answer is not one to learn")
    system = _turns(cells.get("system", []), "system")
    if "messages" in cells:
        return [*system, *_turns(_decoded(cells["messages"]), None)], 0
    if _holds_messages(cells.get("prompt")):
        listed = filter(lambda role: _holds_messages(cells.get(role)), ("prompt", "answer"))
        cells |= {role: _decoded(cells[role]) for role in listed}
    asked = [cells[role] for role in ("instruction", "prompt", "input") if role in cells]
    if not asked:
        raise ValueError("it has no prompt and no messages")
    if len(asked) > 1 and not all(isinstance(part, str | int | float) for part in asked):
        raise ValueError("its prompt has a part that is not text")
    prompt = system + _turns(asked[0] if len(asked) == 1 else "\n\n".join(map(str, asked)), "user")
    return prompt + _turns(cells.get("answer", []), "assistant"), len(prompt)


def tools_of(row: files.Row) -> Any:
    return _decoded(row.values.get("tools"))


def _decoded(value: Any) -> Any:
    """A table holds a list as JSON."""
    with suppress(ValueError, TypeError, RecursionError):
        return json.loads(value)
    return value


def _holds_messages(value: Any) -> bool:
    turns = _decoded(value)
    if not (turns and isinstance(turns, list)):
        return False
    return all(isinstance(turn, dict) and {"role", "content"} <= turn.keys() for turn in turns)


def _turns(value: Any, role: str | None) -> list[Message]:
    if role and isinstance(value, str | int | float):
        return [{"role": role, "content": str(value)}]
    if not isinstance(value, list) or not all(isinstance(turn, dict) for turn in value):
        raise ValueError(f"{shown(value)} is not a list of messages, each with role and content")
    return [_message(turn) for turn in value]


def _message(turn: dict[str, Any]) -> Message:
    """ShareGPT writes `from` and `value`, and Parquet gives every message all the keys."""
    turn = {key: value for key, value in turn.items() if value is not None}
    role = str(turn.pop("role", None) or turn.pop("from", "")).lower()
    content = turn.pop("content", turn.pop("value", "" if "tool_calls" in turn else None))
    if isinstance(content, Sequence) and not isinstance(content, str):
        texts = [part.get("text") if isinstance(part, dict) else None for part in content]
        content = "".join(map(str, texts)) if all(isinstance(t, str) for t in texts) else None
    role = _ROLES.get(role, role)
    if role not in ("system", "developer", "user", "assistant", "tool"):
        raise ValueError(f"the role {shown(role)} is not system, user, assistant or tool")
    if not isinstance(content, str):
        raise ValueError(f"a message of the {role} has no text as its content")
    return turn | {"role": role, "content": content}
