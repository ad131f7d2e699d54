"""`fedweave explain`: what a saved program would send."""

from pathlib import Path
from typing import Annotated

import typer

from fedweave.cli.terminal import say, show


def explain(
    program: Annotated[Path, typer.Argument(metavar="PROGRAM", help="A file that fw.save wrote.")],
) -> None:
    """Show a saved program's phases, and each value that leaves a client."""
    import fedweave as fw
    from fedweave.compiler.storage.files import absent_host, read

    loaded = read(program, absent_host)
    say(f"SHA-256: {loaded.hash}")
    say(f"Custom calls: {', '.join(sorted(loaded.custom_calls)) or 'none'}")
    parts = [part for part in vars(loaded.program).values() if isinstance(part, fw.Computation)]
    main = getattr(loaded.program, "next", loaded.program)
    for part in dict.fromkeys([main, *parts]):
        explanation = fw.explain(part)
        # Any part of a process could aggregate, so none that has a phase is passed over.
        if part is main or explanation.phases:
            show(f"\n{explanation}")
