"""An explanation as plain text, and as a diagram in HTML."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from html import escape
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fedweave.compiler.explanation import ExplainedPhase, ExplainedUpload, Explanation, Item

_PROTECTION = {
    "secure": "secure: the server learns only the total (no cryptography when simulated)",
    "plain": "plain: the server can see each client's value",
    "collected": "collected: the server receives each client's raw value, unprotected",
}
_NO_PHASES = "No phases: the clients work on no data of their own, and nothing leaves them."
_PRIVACY = "Privacy of one call"
_COLOUR = {"down": "#3b78c3", "secure": "#2e8b57", "plain": "#c07a12", "collected": "#cc3d3d"}
_SHOWN_NAMES = 12


def text(explanation: Explanation) -> str:
    lines = [f"{explanation.name}: {explanation.type_signature}"]
    for number, phase in enumerate(explanation.phases, 1):
        lines += ["", f"Phase {number} of {len(explanation.phases)}", *_phase_lines(phase)]
    if not explanation.phases:
        lines += ["", _NO_PHASES]
    if explanation.finish:
        lines += ["", f"At the end, the server runs {_listed(explanation.finish)}"]
    if explanation.kept:
        lines += ["", "Results that stay at the clients", *_table(explanation.kept, "  ")]
    if explanation.privacy:
        lines += ["", f"{_PRIVACY}: {explanation.privacy}"]
    return "\n".join(lines)


def _phase_lines(phase: ExplainedPhase) -> Iterator[str]:
    if phase.server:
        yield f"  The server runs {_listed(phase.server)}"
    yield f"  Broadcast to each client: {_total(phase.broadcast)}"
    yield from _table(phase.broadcast, "    ")
    yield f"  Each client runs {_listed(phase.clients)}"
    yield f"    simulated as: {phase.strategy}"
    yield f"  Leaving each client: {_total([i for upload in phase.uploads for i in upload.items])}"
    for upload in phase.uploads:
        yield f"    {upload.operator}, {_PROTECTION[upload.protection]}"
        if upload.location:
            yield f"      at {upload.location}"
        yield from _table(upload.items, "      ")


def _table(items: Sequence[Item], indent: str) -> list[str]:
    rows = [(item.path, str(item.type), _size(item.bytes)) for item in items]
    a, b, c = (max((len(row[column]) for row in rows), default=0) for column in range(3))
    return [f"{indent}{path:{a}}  {type_:{b}}  {size:>{c}}" for path, type_, size in rows]


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _SHOWN_NAMES} more" if len(names) > _SHOWN_NAMES else ""
    return (", ".join(names[:_SHOWN_NAMES]) or "no computation") + more


def _size(size: int | None) -> str:
    return "size varies" if size is None else f"{size:,} byte{'s' * (size != 1)}"


def _total(items: Sequence[Item]) -> str:
    known = [item.bytes for item in items if item.bytes is not None]
    if len(known) == len(items):
        return _size(sum(known)) if items else "nothing"
    return (f"{_size(sum(known))}, and " if known else "") + "values whose size varies"


def diagram(explanation: Explanation) -> str:
    """Time runs down the page, with the server on the left and the clients on the right.

    The styles are inline, since notebooks strip style sheets from output that they do not trust.
    """
    rows = [_row("<b>Server</b>", "", "<b>Each client</b>")]
    for number, phase in enumerate(explanation.phases, 1):
        heading = f"Phase {number} of {len(explanation.phases)}"
        rows.append(f'<div style="border-top:1px dashed #8888;opacity:.7">{heading}</div>')
        rows += [_row(_box(phase.server), "", "")] if phase.server else []
        if phase.broadcast:
            rows.append(_row("", _arrow("down", "broadcast", phase.broadcast), ""))
        rows.append(_row("", "", _box(phase.clients, phase.strategy)))
        rows += [_row("", _upload(upload), "") for upload in phase.uploads]
    kept = _box([item.path for item in explanation.kept], "stays here") if explanation.kept else ""
    rows.append(_row(_box(explanation.finish) if explanation.finish else "", "", kept))
    if explanation.privacy:
        rows.append(f"<div><b>{_PRIVACY}</b>: {escape(explanation.privacy)}</div>")
    title = (
        f"<details><summary><b>{escape(explanation.name)}</b></summary>"
        f"<pre>{escape(explanation.type_signature.formatted())}</pre></details>"
    )
    return f'<div style="max-width:56em;font:13px sans-serif">{title}{"".join(rows)}</div>'


def _row(*cells: str) -> str:
    style = "display:grid;grid-template-columns:1fr 2fr 1fr;gap:8px;margin:6px 0;text-align:center"
    inner = "".join(f'<div style="min-width:0;overflow-wrap:anywhere">{c}</div>' for c in cells)
    return f'<div style="{style}">{inner}</div>'


def _box(names: Sequence[str], note: str = "") -> str:
    style = "border:1px solid #888;border-radius:6px;padding:6px;background:#8881"
    small = f'<div style="opacity:.7;font-size:11px">{escape(note)}</div>' if note else ""
    return f'<div style="{style}"><code>{escape(_listed(names))}</code>{small}</div>'


def _upload(upload: ExplainedUpload) -> str:
    return _arrow(upload.protection, upload.operator, upload.items, _PROTECTION[upload.protection])


def _arrow(kind: str, label: str, items: Sequence[Item], note: str = "") -> str:
    colour = _COLOUR[kind]
    shaft = f'<div style="flex:1;border-top:2px solid {colour}"></div>'
    line = shaft + "&#9654;" if kind == "down" else "&#9664;" + shaft
    table = escape("\n".join(_table(items, "")))
    return (
        f'<div style="color:{colour}"><b>{escape(label)}</b>: {_total(items)}'
        f'<div style="display:flex;align-items:center;line-height:1">{line}</div>'
        f"{escape(note)}</div>"
        f"<details{' open' * (len(items) <= _SHOWN_NAMES)}><summary>values</summary>"
        f'<pre style="margin:0;text-align:left;overflow-x:auto">{table}</pre></details>'
    )
