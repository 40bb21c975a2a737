"""What a setting's type accepts, and what a bare word means under it."""

import re
import types
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel

from surefoot.recipes.settings import Named
from surefoot.recipes.sources import Bare, parse_yaml

_NOTHING = ("none", "null", "~", "")
_INTEGER = re.compile(r"[+-]?\d+(_\d+)*")
_REAL = re.compile(r"[+-]?((\d+(_\d+)*\.?\d*|\.\d+)([eE][+-]?\d+)?)")


@dataclass
class Kind:
    """A type annotation with its unions flattened."""

    plain: set[Any] = field(default_factory=set)
    choices: list[Any] = field(default_factory=list)
    named: bool = False
    section: type[BaseModel] | None = None
    item: Any = None
    """The annotation of a list's items."""
    entry: Any = None
    """The annotation of a dict's values."""

    @classmethod
    def of(cls, annotation: Any) -> "Kind":
        kind = cls()
        kind._add(annotation)
        return kind

    def _add(self, annotation: Any) -> None:
        origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
        if origin is Annotated:
            self.named |= get_args(Named)[1] in arguments
            self._add(arguments[0])
        elif origin in (Union, types.UnionType):
            for argument in arguments:
                self._add(argument)
        elif origin is Literal:
            self.choices += arguments
        elif origin in (list, tuple, set, frozenset):
            self.item = arguments[0] if arguments else Any
        elif origin is dict:
            self.entry = arguments[1] if arguments else Any
        elif isinstance(origin, type) and issubclass(origin, BaseModel):
            self.section = origin
        else:
            self.plain.add(origin)

    def read(self, word: Bare) -> Any:
        """The value that `word` stands for. Lists and dicts may still hold bare words."""
        text, anything = word.strip(), Any in self.plain
        for choice in self.choices:
            if text.lower() == str(choice).lower():
                return choice
        if text.lower() in _NOTHING and (anything or type(None) in self.plain):
            return None
        if anything or self.item or self.entry or self.section:
            if text.startswith("(") and text.endswith(")"):
                text = f"[{text[1:-1]}]"
            if text.startswith(("[", "{")):
                return parse_yaml(text)
        if self.item and text.lower() in _NOTHING:
            return []
        if (self.item and not self.plain - {type(None)}) or (
            (self.item or anything) and "," in text
        ):
            return [Bare(part.strip()) for part in text.split(",") if part.strip()]
        if anything and text.lower() in ("true", "false"):
            return text.lower() == "true"
        if anything or self.plain & {int, float}:
            if _INTEGER.fullmatch(text):
                return int(text)
            if _REAL.fullmatch(text):
                return float(text)
        return str(word)
