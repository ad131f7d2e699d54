"""`fedweave audit`: checks and rotates a site's audit log."""

from pathlib import Path
from typing import Annotated

import typer

from fedweave.cli.terminal import say, warn
from fedweave.errors import FedweaveValueError

audit = typer.Typer(
    help="Verify and rotate a site's audit log.", no_args_is_help=True, rich_markup_mode=None
)

_Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The site's folder.")]


@audit.command()
def verify(
    folder: _Folder,
    head: Annotated[
        str | None, typer.Option(metavar="HASH", help="An earlier head, which must be in the log.")
    ] = None,
) -> None:
    """Check that no line of the log, or of its rotated files, was changed, added or removed."""
    from fedweave.deploy.site.audit import chain_of

    count, unchained, last, has_head = 0, 0, None, head is None
    for path in [*sorted(folder.glob("audit-*.jsonl")), _log_in(folder)]:
        for number, link in enumerate(chain_of(path), 1):
            if last is None and link.before:
                warn("The log's earlier files are not here, so they are not checked.")
            previous = link.entry and link.entry.previous
            if previous is None and link.entry and unchained < count:
                raise FedweaveValueError(f"{path}, line {number:,}: the entry is not in the chain.")
            if previous not in (None, link.before) or last not in (None, link.before):
                raise FedweaveValueError(
                    f"{path}, line {number:,}: the chain is broken. What comes just before that "
                    "line was changed, added or removed."
                )
            unchained += previous is None and unchained == count
            count, last, has_head = count + 1, link.after, has_head or link.after == head
    if not has_head:
        raise FedweaveValueError("That head is not in the log. It was cut short or rewritten.")
    if count and unchained == count:
        warn("An earlier release wrote this log. The chain will cover it from the next entry on.")
    say(f"The chain of {count:,} lines is whole. Its head is {last}")


@audit.command()
def rotate(folder: _Folder) -> None:
    """Move the log's entries to a dated file. The site may be running, and forgets nothing."""
    from fedweave.deploy.site.audit import AuditLog

    _log_in(folder)
    say(f"The entries so far are in {AuditLog(folder).rotate()}.")


def _log_in(folder: Path) -> Path:
    from fedweave.deploy.site.audit import AUDIT

    if not (folder / AUDIT).is_file():
        raise FedweaveValueError(f"There is no {folder / AUDIT}.")
    return folder / AUDIT
