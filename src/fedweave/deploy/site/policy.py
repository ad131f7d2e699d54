"""What a site allows, whatever its operator is shown and approves."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from fedweave.compiler.explanation import COLLECTED, PLAIN
from fedweave.deploy.identity.keys import PathLike
from fedweave.deploy.protocol.manifest import Manifest
from fedweave.deploy.protocol.programs import OfferedProgram, bytes_of
from fedweave.deploy.site.ledger import SiteBudget
from fedweave.errors import FedweaveError, FedweaveValueError
from fedweave.experiment.config import settings
from fedweave.names import listed, printable, quoted

_Positive = Annotated[int, msgspec.Meta(ge=1)]
_Size = Annotated[float, msgspec.Meta(gt=0, le=1e6)]

# JAX's own: a check of shapes, and operations that XLA expands or has built in.
USUAL_CALLS = (
    "Sharding",
    "cu_threefry2x32_ffi",
    "mhlo.erf",
    "mhlo.topk",
    "shape_assertion",
    "stablehlo.dynamic_reduce_window",
    "stablehlo.dynamic_top_k",
)


class Policy(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The limits that a site holds a coordinator to, whatever its operator approves.

    A site refuses a manifest that breaks them, before its operator is asked.

    Attributes:
        version: The version of the policy's format.
        min_cohort: The fewest sites in a call, and the lowest threshold of a secure sum.
        min_cell: The fewest units in any subset or cell of a standard request. With 1 there is no
            minimum. A unit is a row, except at a standing site that names one.
        plain: Whether to allow aggregation outside a secure sum. The coordinator then sees this
            site's own contribution, such as its model update.
        collect: Whether to allow `fw.federated_collect`, which hands this site's own values to the
            coordinator's program.
        custom_calls: The StableHLO custom calls that a program may make. By default they are JAX's
            shape checks and a few built-in operations. Giving any replaces those.
        max_rounds: The highest limit on calls that a manifest may ask for, or None for no limit.
        max_total_rounds: The most calls that the site ever answers, over all runs and programs, or
            None for no limit.
        max_download_mb: The largest message that the site accepts, in megabytes.
        max_upload_mb: The largest message that the site sends, in megabytes.
        seeds: Whether the coordinator's seed may decide the random bits that a program draws at
            this site. The noise and sampling of a private operator never come from it.
        unit: What the privacy budget protects: `"row"`, or the name of a column, such as the
            patient's id. Give it with `epsilon` and `delta`, or none of them for no budget.
        epsilon: The most that all private requests together may ever spend, for each name of data.
        delta: The delta of the budget, in (0, 1).
        unverified: Whether a site with a budget may also run programs that it cannot verify as
            private. They are outside the budget, and may reveal any row.

    Examples:
        >>> secure_only = fw.deploy.Policy(plain=False, min_cohort=3)
        >>> with open("policy.toml", "w") as file:
        ...     print("plain = false", "min_cohort = 3", sep="\\n", file=file)
        >>> fw.deploy.Policy.of("policy.toml") == secure_only
        True
    """

    version: Literal[1] = 1
    min_cohort: _Positive = 2
    min_cell: _Positive = 1
    plain: bool = True
    collect: bool = False
    custom_calls: tuple[str, ...] = USUAL_CALLS
    max_rounds: _Positive | None = None
    max_total_rounds: _Positive | None = None
    max_download_mb: _Size = 1000
    max_upload_mb: _Size = 1000
    seeds: bool = True
    unit: Annotated[str, msgspec.Meta(min_length=1)] | None = None
    epsilon: _Size | None = None
    delta: Annotated[float, msgspec.Meta(gt=0, lt=1)] | None = None
    unverified: bool = False

    @staticmethod
    def of(given: "Policy | PathLike | None") -> "Policy":
        """Checks a policy, or reads one from a file.

        Args:
            given: A policy, the path of a TOML file with the same keys, or None for the defaults.

        Returns:
            The policy, with every value checked.

        Raises:
            FedweaveError: If the file is unreadable or empty, or has an unknown key or a bad value.
        """
        if given is None:
            return Policy()
        if isinstance(given, Policy):
            where, fields = "The policy", msgspec.structs.asdict(given)
        else:
            where, fields = f"The policy {printable(given)}", settings.read(Path(given))
        if not fields:
            raise FedweaveValueError(f"{where} is empty.")
        try:
            policy = msgspec.convert(settings.keyed("", fields, Policy.__struct_fields__), Policy)
            budget_of(policy)  # which checks it
            return policy
        except (FedweaveError, msgspec.ValidationError) as error:
            reason = error.message if isinstance(error, FedweaveError) else error
            raise FedweaveValueError(f"{where}: {printable(reason).rstrip('.')}.") from None


def digest_of(policy: Policy, **more: Any) -> str:
    """Defaults are left out, so that a later release's new keys void no approval."""
    usual, own = (msgspec.structs.asdict(each) for each in (Policy(), policy))
    changed = {key: value for key, value in own.items() if value != usual[key]}
    return hashlib.sha256(msgspec.json.encode(changed | more, order="sorted")).hexdigest()[:16]


def budget_of(policy: Policy) -> SiteBudget | None:
    terms: dict[str, Any] = {"unit": policy.unit, "epsilon": policy.epsilon, "delta": policy.delta}
    if len(lacking := [key for key in terms if terms[key] is None]) == len(terms):
        return None
    if lacking:
        raise FedweaveValueError(
            f"A budget needs unit, epsilon and delta, and lacks {' and '.join(lacking)}."
        )
    if policy.unit == "client":
        raise FedweaveValueError(
            "A site cannot see the noise that protects a whole client. "
            'Give unit = "row", or the name of a column.'
        )
    return SiteBudget(**terms)


def objections(
    policy: Policy, manifest: Manifest, programs: list[OfferedProgram], site: str
) -> Iterator[str]:
    """Those that show before the first round. Each call is checked again."""
    own = [len(source.sites) for source in manifest.sources.values() if site in source.sites]
    if own and min(own) < policy.min_cohort:
        yield f"A cohort of {min(own)} is below this site's minimum, {policy.min_cohort}."
    if policy.max_rounds and manifest.rounds > policy.max_rounds:
        yield f"It asks for {manifest.rounds:,} rounds, and max_rounds is {policy.max_rounds:,}."
    for program in programs:
        name = quoted(program.computation.__name__)
        if calls := sorted(program.custom_calls - {*policy.custom_calls}):
            yield f"{name} makes the custom calls {listed(calls)}, which custom_calls lacks."
        if program.hash in manifest.local:
            continue
        protections = {each.protection for p in program.explanation.phases for each in p.uploads}
        if PLAIN in protections and not policy.plain:
            yield f"{name} aggregates outside the secure sum, and plain is false."
        if COLLECTED in protections and not policy.collect:
            yield f"{name} collects single sites' values, and collect is false."
        sizes = [bytes_of(cut.clear + cut.masked) or 0 for cut in program.cuts]
        if (most := max(sizes, default=0) / 1e6) > policy.max_upload_mb:
            yield f"{name} uploads {most:.3g} MB, and max_upload_mb is {policy.max_upload_mb:g}."
