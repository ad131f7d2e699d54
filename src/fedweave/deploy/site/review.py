"""A site's check of an offer's programs, against its policy and its data."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import fedweave as fw
from fedweave.compiler.storage import files
from fedweave.data import ClientData
from fedweave.deploy.protocol.manifest import Manifest
from fedweave.deploy.protocol.messages import Offer, Violation
from fedweave.deploy.protocol.programs import OfferedProgram
from fedweave.deploy.site.description import described
from fedweave.deploy.site.policy import Policy, objections
from fedweave.deploy.site.tables import as_one_client, sources
from fedweave.errors import FedweaveError, FedweaveValueError
from fedweave.kernels.base import LocalFunction
from fedweave.names import listed, printable, quoted
from fedweave.types import FunctionType


@dataclass(frozen=True, repr=False)
class Review:
    """Printed, it is what the operator approves."""

    manifest: Manifest
    programs: dict[str, OfferedProgram]
    data: dict[str, ClientData]

    @property
    def hash(self) -> str:
        return self.manifest.hash

    def __repr__(self) -> str:
        return "\n".join(described(self.manifest, self.programs.values(), self.data))


def reviewed(offer: Offer, site: str, policy: Policy, host: Mapping[str, Any], data: Any) -> Review:
    """A `Violation` may be sent to the coordinator. Any other error is for the operator alone."""
    manifest, programs = offer.manifest, _programs(offer, host)
    if faults := [*objections(policy, manifest, programs, site)]:
        raise Violation(" ".join(["The site's policy forbids it.", *faults]))
    wanted = [name for name, source in manifest.sources.items() if site in source.sites]
    found, own = _sources(manifest, wanted, data, site), {}
    for name in wanted:
        if name not in found:
            raise FedweaveValueError(
                f"The manifest needs the data {quoted(name)}, and the site has {listed(found)}."
            )
        own[name] = as_one_client(found[name], site)
        if str(own[name].batch_type) != (expected := manifest.sources[name].batch_type):
            raise FedweaveValueError(
                f"The data {quoted(name)} must be {printable(expected)}, "
                f"and is {own[name].batch_type}."
            )
    return Review(manifest, {program.hash: program for program in programs}, own)


def _sources(
    manifest: Manifest, wanted: list[str], data: Any, site: str
) -> Mapping[str, ClientData]:
    """The site's `data`, as `Site` takes it, by name."""
    if isinstance(data, Mapping):
        return data
    if manifest.table is not None:
        return sources(manifest.table, wanted, data, site)
    if not isinstance(data, ClientData):
        raise FedweaveValueError("This coordinator describes no table. Join it from Python.")
    return {"data": data}


def _programs(offer: Offer, host: Mapping[str, Any]) -> list[OfferedProgram]:
    supplied, absent = {**fw.analytics.HOST_KERNELS, **host}, list[LocalFunction]()

    def hosts(name: str, type_: FunctionType) -> LocalFunction:
        if name in supplied:
            return files.supplier(supplied)(name, type_)
        absent.append(files.absent_host(name, type_))  # which is fine if only the server runs it
        return absent[-1]

    try:
        programs = [OfferedProgram(file, hosts) for file in offer.programs]
    except FedweaveError as error:
        raise Violation(f"A program cannot be loaded: {error.message.rstrip('.')}.") from None
    if [program.hash for program in programs] != offer.manifest.programs:
        raise Violation("The programs are not those that the manifest names.")
    run_here = {step.op for program in programs for step in program.steps_at_sites()}
    if lacking := [kernel.name for kernel in absent if kernel in run_here]:
        raise Violation(
            f"It needs the host kernel {listed(lacking)}, which this site was not given."
        )
    return programs
