"""`fedweave serve` and `fedweave status`: the coordinator of a real federation."""

import contextlib
import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from fedweave.cli import options
from fedweave.cli.runs import new_folder, overrides_of, show_notes, source_of
from fedweave.cli.terminal import say, warn
from fedweave.names import quoted


def serve(
    source: Annotated[
        Path,
        typer.Argument(metavar="EXPERIMENT.toml|RUN", help="An experiment, or a run's folder."),
    ],
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="0.0.0.0 admits other machines.")
    ] = "127.0.0.1:7070",
    identity: options.IdentityFolder = options.IDENTITY,
    roster: options.RosterFile = options.ROSTER,
    out: options.Out = None,
    resume: options.Resume = False,
    rounds: options.Rounds = None,
    quorum: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Sites that a round needs. By default, all."),
    ] = None,
    wait: Annotated[
        float, typer.Option(metavar="SECONDS", min=0, help="For the sites to join and approve.")
    ] = 3600,
    deadline: Annotated[float, typer.Option(metavar="SECONDS", help="For each answer.")] = 600,
    idle: options.Idle = 60,
    survey: Annotated[
        bool,
        typer.Option(help="Fit features to the sites' statistics, and not only to declarations."),
    ] = True,
    assignments: options.Assignments = None,
) -> None:
    """Run an experiment at the roster's sites."""
    from fedweave.clients import LeftOut
    from fedweave.deploy import Coordinator
    from fedweave.deploy.coordinator.experiment import at_sites, hand_out
    from fedweave.experiment import runner
    from fedweave.experiment.config import file
    from fedweave.experiment.storage import folder

    name, source = source.absolute().stem, source_of(source)
    overrides = overrides_of({"rounds": rounds}, assignments)
    with contextlib.ExitStack() as stack:
        out = runner.destination(source, out, resume)
        experiment = file.read(source, overrides, for_sites=True)
        coordinator = stack.enter_context(
            Coordinator(
                listen, identity, roster, quorum=quorum, deadline=deadline, idle=idle, tell=warn
            )
        )
        if out is None:
            out = stack.enter_context(new_folder(name))
        elif not resume:  # so that it can be resumed, however early it is stopped
            out.mkdir(parents=True, exist_ok=True)
        say(f"Listening at {coordinator.address}. Run folder: {out}")
        try:
            terms: dict[str, Any] = {"resume": resume, "wait": wait, "survey": survey, "log": say}
            without, result = dict[str, str](), None
            while result is None:
                try:
                    ready = at_sites(experiment, coordinator, out, without=without, **terms)
                    show_notes(ready)
                    result = ready.train(out, resume)
                except LeftOut as refusal:  # for a minimum count, before any round
                    without |= refusal.reasons
                    for site, why in refusal.reasons.items():
                        warn(f"{quoted(site)} is left out: {why}")
            hand_out(ready, result, coordinator, out)
        except BaseException:
            if (out / folder.MANIFEST).exists():
                words = [out, "--resume", "--listen", coordinator.address, "--identity", identity]
                words += ["--roster", roster, *(["--quorum", quorum] if quorum else [])]
                again = f"fedweave serve {shlex.join(map(str, words))}"
                say(f"Stopped. The sites keep dialling. To go on, run: {again}", sys.stderr)
            raise
    for line in ready.outcome(result):
        say(line)
    say(f"Done. Report: {out / folder.REPORT}")


def status(
    address: options.Address,
    identity: options.IdentityFolder = options.IDENTITY,
    roster: options.RosterFile = options.ROSTER,
    as_json: options.Json = False,
) -> None:
    """Ask a running coordinator what it is doing, and which sites it has."""
    import msgspec

    from fedweave.deploy import Identity, Roster
    from fedweave.deploy.coordinator.hub import READY
    from fedweave.deploy.transport import status_of

    found = status_of(address, Identity(identity), Roster(roster))
    if as_json:
        print(msgspec.json.encode(found).decode())
        return
    where = f"Run {found.run!r}" + (f", round {found.round:,}" if found.round else "")
    calls = f"Calls since it started: {found.calls:,}"
    say(f"{where if found.run else 'No run yet'}: {found.activity}. {calls}.")
    say(f"{[*found.sites.values()].count(READY)} of {len(found.sites)} sites are ready.")
    for name, state in found.sites.items():
        say(f"  {name}: {state}")
    for name, contact in found.contacts.items():
        say(f"Last heard from {name} at {contact.time}. It runs Fedweave {contact.version}.")
    for refusal in found.refused:
        say(f"Refused from {refusal}")
