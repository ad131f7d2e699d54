"""The private operators, as users call them while a federated computation is traced."""

from collections.abc import Callable, Iterable
from typing import Any

import jax.numpy as jnp

import fedweave as fw
from fedweave.errors import FedweaveTypeError, require_count, require_number
from fedweave.ir import totals
from fedweave.ir.expressions import Expression, Tuple, signature
from fedweave.ir.operator import kernel
from fedweave.ir.private import clients
from fedweave.ir.private.mechanisms import Claim, Grid, OverClients, OverUnits
from fedweave.ir.private.unit_reduce import PRIVATE_REDUCE, SECRET, UNIT_ENTROPY, total_type
from fedweave.kernels.jax import norms
from fedweave.language.coercion import function, lift, zipped
from fedweave.language.tracer import bind, require_tracing
from fedweave.types import FederatedType, StructType, Type, values

# Steps of 2**-40 of the clip, with room for 8 million clients.
FINE_GRID = Grid(41, 2**23)


def sum_over_clients(
    value: Any, *, clip: float | fw.Value, noise_multiplier: float, secure: bool = False
) -> fw.Value:
    """Sums the clients' values with differential privacy for whole clients.

    Each value is clipped to the L2 norm `clip`, or counts as zero if it is not finite. The server
    adds Gaussian noise to the sum, and is trusted to do so.

    Type rule: `{T}@CLIENTS -> T@SERVER`.

    Args:
        value: Real numbers of a known shape at the clients, or a container of them.
        clip: A number, or a scalar `Value` at the server that depends on no secret.
        noise_multiplier: The noise's standard deviation, divided by `clip`.
        secure: Whether the server sees only a secure sum, before it adds the noise.

    Returns:
        The noisy sum at the server, in floats of at least 32 bits.

    Examples:
        >>> @fw.federated_computation("{float32[2]}@CLIENTS")
        ... def total(values):
        ...     return fw.privacy.sum_over_clients(values, clip=5.0, noise_multiplier=0.0)
        >>> print(total([[1, 0], [30, 40]]).round(3))  # [30, 40] becomes [3, 4]
        [4. 4.]
    """
    noise = require_number("noise_multiplier", noise_multiplier, "[0, inf)")
    value = _placed(value)
    total = private_sum(value, clip, OverClients(noise, grid=FINE_GRID if secure else None))[0]
    narrow = total_type(value.type_signature.children[0])

    def narrowed(total: Any) -> Any:
        leaves = iter(totals.flat(total, narrow))
        return values.build(narrow, lambda leaf: next(leaves).astype(leaf.dtype))

    return fw.federated_map(fw.jax_computation(narrowed, total.type_signature.children[0]), total)


def sum_over_units(
    rows: fw.Value,
    contribution: Callable[..., Any],
    *,
    clip: float | fw.Value,
    noise_multiplier: float,
    unit: str | None = None,
    max_rows: int = 16,
    sampling_rate: float = 1.0,
    given: Any = None,
    labels: Iterable[str] = (),
) -> fw.Value:
    """Sums over each client's rows or patients, with noise that the client adds itself.

    It is one step of `reduce_over_units`, which explains the units and the other arguments. The
    result is private, so it may leave the client through any aggregation.

    Type rule: `{B*}@CLIENTS -> {T}@CLIENTS`, where `contribution` is `(B -> T)`.

    Args:
        rows: The cohort, as the program was given it.
        contribution: A JAX function of one unit's rows, and of `given` if there is one.
        clip: The largest L2 norm of one unit's contribution.
        noise_multiplier: The noise's standard deviation, divided by `clip`.
        unit: The column that identifies a unit. By default, each row is one.
        max_rows: With `unit`, how many of a unit's rows are used.
        sampling_rate: The chance with which each unit is taken.
        given: Values at the clients that `contribution` reads, which depend on no secret.
        labels: The texts that `contribution` can tell apart.

    Returns:
        Each client's noisy sum, in floats of at least 32 bits.

    Examples:
        >>> visits = {"patient": ["p", "p", "q"], "cost": [2.0, 9.0, 1.0]}
        >>> data = fw.data.ClientData.from_arrays(visits, clients=["a", "a", "b"])
        >>> terms = {"unit": "patient", "clip": 10.0, "noise_multiplier": 0.0}
        >>> @fw.federated_computation(data.batches(1).type_signature)
        ... def total(cohort):
        ...     own = fw.privacy.sum_over_units(cohort, lambda rows: rows["cost"].sum(), **terms)
        ...     return fw.federated_sum(own)
        >>> print(round(total(data.batches(1)), 3))  # the 11 of p is clipped to 10
        11.0
    """
    extra = () if given is None else (_placed(given),)
    mechanism = _over_units(noise_multiplier, sampling_rate, 1, unit, max_rows, labels)
    taken = [_unit_type(rows, mechanism), *(each.type_signature.children[0] for each in extra)]
    parameter = StructType(taken) if extra else taken[0]
    each = fw.Computation(function(contribution, parameter, "contribution"))
    total = total_type(each.type_signature.result)
    totals.require(PRIVATE_REDUCE, total, totals.REALS, "contribution")
    zeros = kernel(
        "zeros", lambda: values.build(total, lambda t: jnp.zeros(t.shape, t.dtype)), None
    )

    @fw.federated_computation
    def contribute(carry: fw.Value, own: fw.Value, entropy: fw.Value) -> Any:
        return each((own, carry[1]) if extra else own)

    @fw.federated_computation
    def keep(carry: fw.Value, total: fw.Value) -> Any:
        return total, *[carry[1] for _ in extra]

    start = fw.federated_eval(fw.Computation(zeros), fw.CLIENTS)
    return _reduced(rows, (start, *extra), contribute, keep, clip, mechanism)[0]


def reduce_over_units(
    rows: fw.Value,
    carry: Any,
    contribution: Callable[..., Any],
    update: Callable[..., Any],
    *,
    clip: float | fw.Value,
    noise_multiplier: float,
    sampling_rate: float,
    steps: int,
    unit: str | None = None,
    max_rows: int = 16,
    labels: Iterable[str] = (),
) -> fw.Value:
    """Runs a loop of private sums over each client's rows or patients, as DP-SGD does.

    Each step takes each unit with the chance `sampling_rate`, and then computes

        total = noise + sum(clipped(contribution(carry, the unit's rows, entropy)))
        carry = update(carry, total)

    A contribution that is not finite counts as zero. The client draws the sample and the noise.

    A unit is a row or, with `unit`, the first `max_rows` rows that share that column's value. A row
    whose value is missing is left out. The cohort's batching is ignored, so no row counts twice.

    Type rule: `<{B*}@CLIENTS,{C}@CLIENTS> -> {C}@CLIENTS`.

    Args:
        rows: The cohort, as the program was given it.
        carry: Values at the clients that depend on no secret. The functions read nothing else.
        contribution: A JAX function of the carry, one unit's rows as a batch, and a `uint32[2]` of
            fresh random bits. It gives real numbers of a known shape.
        update: A function of the carry and the noisy total, which gives the next carry.
        clip: The largest L2 norm of a contribution: a number, or a scalar `Value` at the clients
            that depends on no secret.
        noise_multiplier: The noise's standard deviation, divided by `clip`.
        sampling_rate: The chance with which each unit is taken in each step.
        steps: The number of steps.
        unit: The column, of text or numbers, that identifies a unit. By default, each row is one.
        max_rows: With `unit`, how many of a unit's rows are used.
        labels: `contribution` gets each text as an `int32`: its position in this list, or -1.

    Returns:
        Each client's last carry, which is private.
    """
    mechanism = _over_units(noise_multiplier, sampling_rate, steps, unit, max_rows, labels)
    return _reduced(rows, carry, contribution, update, clip, mechanism)


def private_sum(
    message: fw.Value, clip: Any, mechanism: OverClients, decode: Any = None, tree: Any = None
) -> tuple[fw.Value, fw.Value]:
    """The noisy total of `decode(message)` in float64, and the next tree."""
    value = clients.PRIVATE_SUM.member("value", message.type_signature)
    decoding = Tuple(()) if decode is None else function(decode, value, "decode")
    value = value if decode is None else signature(decoding).result
    return _noisy(clients.PRIVATE_SUM, [lift(message), decoding], value, clip, mechanism, tree)


def noised(
    total: fw.Value, clip: Any, mechanism: OverClients, tree: Any = None
) -> tuple[fw.Value, fw.Value]:
    """Like `private_sum`, for a total whose sensitivity is someone's promise."""
    value = clients.NOISED.member("total", total.type_signature, fw.SERVER)
    return _noisy(clients.NOISED, [lift(total)], value, clip, mechanism, tree)


def claimed(value: Any, *, epsilon: float, delta: float, reason: str) -> fw.Value:
    """`value`, which is at the server, with a guarantee for whole clients that has no proof."""
    claim = Claim(float(epsilon), float(delta), reason)
    return fw.Value(bind(clients.CLAIMED(lift(_placed(value)), options=[claim])))


def _noisy(
    operator: Any,
    first: list[Expression],
    value: Type,
    clip: Any,
    mechanism: OverClients,
    tree: Any,
) -> tuple[fw.Value, fw.Value]:
    operator.require_numbers(value)
    nothing = fw.federated_value((), fw.SERVER)
    wanted: Any = clients.entropy_types(value, mechanism)
    draws = [fw.federated_entropy(fw.SERVER, each.shape) for each in wanted]
    entropy = fw.federated_zip(draws) if draws else nothing
    others = map(lift, (_clip(clip), entropy, nothing if tree is None else tree))
    total, grown = fw.Value(bind(operator(*first, *others, options=[mechanism])))
    return total, grown


def _reduced(
    rows: fw.Value, carry: Any, contribution: Any, update: Any, clip: Any, mechanism: OverUnits
) -> fw.Value:
    unit, carry, clip = _unit_type(rows, mechanism), _placed(carry), _clip(clip)
    carried = PRIVATE_REDUCE.member("carry", carry.type_signature)
    each = function(contribution, StructType([carried, unit, UNIT_ENTROPY]), "contribution")
    totals.require(PRIVATE_REDUCE, value := signature(each).result, totals.REALS, "contribution")
    step = function(update, StructType([carried, total_type(value)]), "update", carried)
    if not isinstance(clip.type_signature, FederatedType):
        clip = fw.federated_value(clip, fw.CLIENTS)
    PRIVATE_REDUCE.member("clip", clip.type_signature)

    @fw.federated_computation
    def at_client(*given: fw.Value) -> fw.Value:
        return fw.Value(bind(PRIVATE_REDUCE(*map(lift, given), each, step, options=[mechanism])))

    secret = fw.federated_entropy(fw.CLIENTS, SECRET.shape)  # type: ignore[arg-type]
    return fw.federated_map(at_client, (rows, secret, clip, carry))


def _over_units(
    noise: float, rate: float, steps: int, unit: str | None, max_rows: int, labels: Iterable[str]
) -> OverUnits:
    if not isinstance(unit, str | None):
        raise FedweaveTypeError(f"unit must be a column's name, or None for rows, got {unit!r}.")
    listed = None if isinstance(labels, str) else tuple(labels)
    if listed is None or not all(isinstance(label, str) for label in listed):
        raise FedweaveTypeError(f"labels must be a list of strings, got {labels!r}.")
    return OverUnits(
        require_number("noise_multiplier", noise, "[0, inf)"),
        require_number("sampling_rate", rate, "(0, 1]"),
        require_count("steps", steps),
        unit and str(unit),
        1 if unit is None else require_count("max_rows", max_rows),
        tuple(map(str, listed)),
    )


def _unit_type(rows: Any, mechanism: OverUnits) -> Type:
    batches = PRIVATE_REDUCE.member("rows", _placed(rows).type_signature)
    return PRIVATE_REDUCE.unit_type(PRIVATE_REDUCE.element(batches), mechanism)


def _placed(value: Any) -> fw.Value:
    require_tracing()
    return fw.Value(zipped(lift(value)))


def _clip(clip: Any) -> fw.Value:
    if isinstance(clip, fw.Value):
        return clip
    return fw.to_value(require_number("clip", clip, f"[{norms.LEAST}, {norms.MOST}]"), "float64")
