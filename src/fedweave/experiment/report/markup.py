"""HTML in which text stays text: whatever is not already `Html` is escaped."""

import html
from collections.abc import Iterable, Sequence

from fedweave.names import printable

_UNBROKEN = 20  # A longer name may be broken anywhere, to fit its column.


class Html(str):
    """Markup that this module made."""


def joined(parts: Iterable[object]) -> Html:
    """None adds nothing."""
    kept = (part for part in parts if part is not None)
    return Html("".join(map(_escaped, kept)))


def tag(name: str, /, *children: object, **attributes: object) -> Html:
    listed = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{html.escape(str(text))}"'
        for key, text in attributes.items()
    )
    end = "" if name in ("img", "meta") else f"</{name}>"
    return Html(f"<{name}{listed}>{joined(children)}{end}")


def named(text: object) -> Html:
    """A user's name for something. If it runs right to left, it leaves its neighbours in order."""
    return tag("bdi", text, class_="long") if len(str(text)) > _UNBROKEN else tag("bdi", text)


def note(*children: object) -> Html:
    return tag("p", *children, class_="note")


def section(title: str, *children: object) -> Html | None:
    """None if there is nothing to show."""
    return tag("section", tag("h2", title), *children) if any(children) else None


def table(head: Sequence[object], rows: Iterable[Sequence[object]], kind: str = "") -> Html:
    """The first cell of each row names it."""
    top = tag("tr", *(tag("th", cell, scope="col") for cell in head))
    body = [
        tag("tr", tag("th", first, scope="row"), *(tag("td", cell) for cell in rest))
        for first, *rest in rows
    ]
    whole = tag("table", tag("thead", top), tag("tbody", *body), class_=kind)
    return tag("div", whole, class_="scrolls")


def number(value: float | None) -> str:
    if value is None:
        return "not finite"
    if isinstance(value, int) or 1e3 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return f"{value:.4f}" if 0.1 <= abs(value) <= 1 else f"{value:.4g}"  # so that scores line up


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _escaped(text: object) -> str:
    return text if isinstance(text, Html) else html.escape(printable(text))
