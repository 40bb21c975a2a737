"""HTML in which text is escaped unless it was made here, and the way numbers are written."""

import math
from collections.abc import Iterable
from html import escape


class Html(str):
    """Markup. Any other value that goes into a tag is text."""


def tag(name: str, *children: object, **attributes: object) -> Html:
    """An element. `class_` is written `class` and `data_run` `data-run`; None is left out."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Html(f"<{name}{written}>{join(children)}</{name}>")


def join(parts: Iterable[object]) -> Html:
    return Html(
        "".join(p if isinstance(p, Html) else escape(str(p)) for p in parts if p is not None)
    )


def table(head: Iterable[object], rows: Iterable[Html], class_: str | None = None) -> Html:
    """A table that scrolls sideways when the window is too narrow for it."""
    top = tag("thead", tag("tr", *(tag("th", cell, scope="col") for cell in head)))
    return tag("div", tag("table", top, tag("tbody", *rows), class_=class_), class_="card scrolls")


def row(label: object, *cells: object) -> Html:
    return tag("tr", tag("th", label, scope="row"), *(tag("td", cell) for cell in cells))


def number(value: float) -> str:
    return f"{value:.4g}" if math.isfinite(value) else "not finite"


def duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds * 1000:.3g} ms"
