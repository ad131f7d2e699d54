"""`fedweave identity`: a party's key, and the roster that pins every party's."""

from pathlib import Path
from typing import Annotated

import typer

from fedweave.cli.options import IDENTITY, ROSTER, RosterFile
from fedweave.cli.terminal import say

identity = typer.Typer(
    help="Create keys, and manage the roster.", no_args_is_help=True, rich_markup_mode=None
)


@identity.command()
def new(
    name: Annotated[str, typer.Argument(metavar="NAME", help="This party's name in the roster.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Folder for the key.")] = IDENTITY,
) -> None:
    """Create a private key, and the certificate to send to the coordinator."""
    from fedweave.deploy import Identity
    from fedweave.deploy.identity.keys import CERTIFICATE, KEY

    made = Identity.create(name, out)
    say(f"Keep {out / KEY} on this machine. Send {out / CERTIFICATE} to the coordinator.")
    say(f"Fingerprint: {made.certificate.fingerprint}")


@identity.command()
def add(
    certificates: Annotated[list[Path], typer.Argument(metavar="CERTIFICATE...")],
    roster: RosterFile = ROSTER,
    coordinator: Annotated[
        bool, typer.Option("--coordinator", help="Start a roster with the first as coordinator.")
    ] = False,
) -> None:
    """Add sites to the roster."""
    from fedweave.deploy import Roster
    from fedweave.deploy.identity.keys import Certificate
    from fedweave.errors import FedweaveValueError

    if not (coordinator or roster.exists()):
        raise FedweaveValueError(f"There is no {roster}. Start one with --coordinator CERTIFICATE.")
    for certificate in certificates:  # so that a mistyped one leaves no half-made roster
        Certificate.read(certificate)
    listing = Roster.create(roster, certificates.pop(0)) if coordinator else Roster(roster)
    for certificate in certificates:
        listing.add(certificate)
    list_(roster)


@identity.command()
def replace(
    certificate: Annotated[Path, typer.Argument(metavar="CERTIFICATE")], roster: RosterFile = ROSTER
) -> None:
    """Give a site or the coordinator a new key, and revoke its old one."""
    from fedweave.deploy import Roster

    Roster(roster).replace(certificate)
    list_(roster)


@identity.command()
def revoke(
    name: Annotated[str, typer.Argument(metavar="NAME")], roster: RosterFile = ROSTER
) -> None:
    """Revoke a site's certificate. A running coordinator disconnects it."""
    from fedweave.deploy import Roster

    Roster(roster).revoke(name)
    list_(roster)


@identity.command("list")
def list_(roster: RosterFile = ROSTER) -> None:
    """Show the roster, with fingerprints to compare."""
    from fedweave.deploy import Roster

    for role, certificate in Roster(roster).parties:
        say(f"{role:11}  {certificate.fingerprint}  {certificate.name}")
