"""Random well-typed programs, built through the public API, and a comparison of their outcomes.

Floats stay near 1 and never decide an integer, so two right runs differ only by rounding. An
unused call need not raise, so whatever can raise is part of the program's result.
"""

import dataclasses
import random
from collections import OrderedDict, namedtuple
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

import fedweave as fw
from fedweave.ir.private.mechanisms import OverClients
from fedweave.ir.sequences import UNSTACK
from fedweave.language.tracer import bind
from fedweave.privacy import operators
from fedweave.types import containers, values

FLOAT, VECTOR, INT, ROWS = map(fw.to_type, ["float32", "float32[3]", "int32", "float32[?]"])
BATCHES = fw.SequenceType({"x": "float32[?,3]", "y": "int32[?]"})
Pair = namedtuple("Pair", "left right")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Record:
    head: Any
    tail: Any


CONTAINERS = [
    lambda a, b: (a, b),
    lambda a, b: [a, b, ()],
    lambda a, b: {"q": a, "p": b},
    lambda a, b: OrderedDict(q=a, p=b),
    lambda a, b: fw.Struct([(None, a)], named=b),
    Pair,
    Record,
]


@dataclasses.dataclass(repr=False)
class Program:
    computation: Any
    arguments: tuple
    num_clients: int
    origin: str

    def outcome(self, computation=None, backend=None, seed=0):
        """What `computation`, by default its own, gives for the arguments, or what it raises."""
        with fw.using(backend, seed=seed, num_clients=self.num_clients):
            try:
                return (computation or self.computation)(*self.arguments)
            except fw.FedweaveError as error:
                return error

    def expected(self, seed=0):
        return self.outcome(backend=fw.backends.Reference(), seed=seed)

    def __repr__(self):
        return f"{self.origin}: {self.num_clients} clients, {self.computation}"


def programs(one_round=False, without=(), max_steps=10):
    """A strategy of `Program`s. It shrinks toward fewer steps.

    With `one_round`, each is `(state@SERVER, {data}@CLIENTS) -> (state@SERVER, output@SERVER)`, in
    one phase. `without` names the moves to leave out, of `Builder.MOVES`.
    """
    seeds, steps = st.integers(0, 2**32), st.integers(1, max_steps)
    return st.builds(program, seeds, steps, st.just(one_round), st.just(tuple(without)))


def program(seed, steps, one_round=False, without=(), also=()):
    """`also` names the moves to add to `Builder.MOVES`."""
    builder = Builder(random.Random(seed), one_round, without)
    builder.moves += also
    count = builder.pick([0, 1, 2, 3, 3, 5, 5, 8])
    state = builder.type([FLOAT, VECTOR, INT])
    data = builder.type([FLOAT, VECTOR, INT, ROWS, BATCHES, BATCHES, fw.SequenceType(FLOAT)])
    plain = builder.type([FLOAT, INT, ROWS, BATCHES])
    types = [fw.at_server(state), fw.at_clients(data), plain]
    arguments = builder.datum(state), builder.client_data(data, count), builder.datum(plain)

    def a_round(state, data):
        return builder.round(state, data, steps)

    def anything(state, data, plain):
        return builder.anything(state, data, plain, steps)

    body, arity = (a_round, 2) if one_round else (anything, 3)
    computation = fw.federated_computation(body, *types[:arity])
    origin = f"program({seed}, {steps}, {one_round}, {without}, {also})"
    return Program(computation, arguments[:arity], count, origin)


def assert_same(found, expected, same_containers=True):
    """Two outcomes are equal to rounding, or both are failed checks on values."""
    if isinstance(found, Exception) or isinstance(expected, Exception):
        assert isinstance(found, ValueError), (found, expected)
        assert isinstance(expected, ValueError), (found, expected)
    elif isinstance(expected, np.ndarray | np.generic):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(found, expected, rtol=2e-4, atol=2e-4)
        else:
            np.testing.assert_array_equal(found, expected)
    else:
        assert not same_containers or type(found) is type(expected)
        for pair in zip(_children(found), _children(expected), strict=True):
            assert_same(*pair, same_containers)


def _children(value):
    parts = containers.unpack(value)
    return list(value) if parts is None else parts[2]


def _digest(value):
    """A float and an integer that depend on every number in `value`, and on their order."""
    real, whole = jnp.float32(0.25), jnp.int32(1)
    for leaf in jax.tree.leaves(value):
        if jnp.issubdtype(leaf.dtype, jnp.integer):
            whole = (3 * whole + (leaf % 11).astype(jnp.int32).sum()) % 101
        else:
            real = 0.5 * real + jnp.sin(leaf).sum() / (1 + leaf.size)
    return real + whole / 101, whole


def _delayed(x):
    return jax.lax.scan(lambda last, row: (row, last), jnp.ones(x.shape[1:], x.dtype), x)[1]


def _member(value):
    return value.type_signature.member


def _leaves(value):
    """The parts of a Value that are no structs."""
    if isinstance(getattr(value.type_signature, "member", value.type_signature), fw.StructType):
        return [leaf for part in value for leaf in _leaves(part)]
    return [value]


class Builder:
    """Holds the Values made so far, by placement. Each move adds to them."""

    MOVES = (
        *("map_clients", "map_server", "map_all_equal", "unplaced", "broadcast", "place", "zip"),
        *("sum", "mean", "extreme", "aggregate", "collect", "select", "secure"),
        *("entropy", "client_index", "nested", "over_clients", "over_units"),
    )

    def __init__(self, rng, one_round, without):
        self.rng, self.pick, self.one_round = rng, rng.choice, one_round
        if "entropy" in without:
            without = [*without, "over_clients", "over_units"]  # which draw their noise
        self.moves = [move for move in self.MOVES if move not in without]
        self.plain, self.server, self.clients, self.raising = [], [], [], []
        self.aggregated = []  # in a round, these wait until the clients are done

    def round(self, state, data, steps):
        self.server, self.clients = [state], [data]
        self.run(steps)
        self.server += self.aggregated
        self.map_server()
        update = self.kernel(_member(state))
        return fw.federated_map(update, self.settled(self.server)), fw.federated_zip(
            (self.server[-1], *self.raising)
        )

    def anything(self, state, data, plain, steps):
        self.server, self.clients, self.plain = [state], [data], [plain]
        self.run(steps)
        others = [self.recent(pool) for pool in (self.clients, self.plain) if self.chance(0.6)]
        return self.pick(CONTAINERS)((self.server[-1], *others), self.raising)

    def run(self, steps):
        for _ in range(steps):
            getattr(self, self.pick(self.moves))()

    # Choices, types and data.

    def chance(self, probability):
        return self.rng.random() < probability

    def recent(self, pool):
        return pool[-1] if self.chance(0.5) else self.pick(pool)

    def type(self, leaves, depth=2):
        if depth == 0 or self.chance(0.5):
            return self.pick(leaves)
        return fw.to_type(self.pick(CONTAINERS)(*(self.type(leaves, depth - 1) for _ in "ab")))

    def datum(self, type_):
        if isinstance(type_, fw.SequenceType):
            return [self.datum(type_.element) for _ in range(self.pick([0, 1, 2, 4]))]
        rows = self.pick([1, 2, 3, 3, 5])

        def leaf(own):
            return self.tensor(own, rows) if isinstance(own, fw.TensorType) else self.datum(own)

        return values.build(type_, leaf)

    def tensor(self, type_, rows):
        numbers = np.random.default_rng(self.rng.getrandbits(32))
        shape = [rows if size is None else size for size in type_.shape]
        return numbers.uniform(-3, 3, shape).astype(type_.dtype)

    def client_data(self, type_, count):
        if type_ != BATCHES or self.chance(0.3):
            return [self.datum(type_) for _ in range(count)]
        owners = np.repeat(np.arange(9), [self.pick([1, 2, 4, 7]) for _ in range(9)])
        columns = {name: self.tensor(t, len(owners)) for name, t in BATCHES.element.elements}
        data = fw.data.ClientData.from_arrays(columns, clients=owners)
        chosen = data.select(self.rng.sample(data.client_ids, count))
        return chosen.batches(self.pick([2, 3]), self.pick([1, 2]), shuffle=self.pick([None, 1]))

    # Local work.

    def kernel(self, result):
        """A JAX function from any tensors to `result`."""
        scale, shift = self.rng.uniform(-1, 1), self.rng.randrange(7)

        def mix(*arguments):
            real, whole = _digest(arguments)

            def leaf(type_):
                ramp = np.arange(np.prod(type_.shape, dtype=int), dtype=np.int32)
                ramp = ramp.reshape(type_.shape) + shift
                if type_.dtype == np.int32:
                    return (whole + ramp) % 8
                return jnp.cos(scale * real + ramp.astype(np.float32))

            return values.build(result, leaf)

        return lambda argument, *more: mix(argument, *more)

    def rowwise(self):
        """A JAX function that keeps its argument's type, `?` included. A scan cannot be masked."""
        change = self.pick([jnp.negative, jnp.abs, partial(jnp.sort, axis=0), _delayed])
        return lambda argument: jax.tree.map(lambda x: change(x) if x.ndim else -x, argument)

    def tensors(self, value, scope):
        """`value`, with each sequence in it reduced."""
        if fw.SequenceType not in value.type_signature.kinds:
            return value
        if isinstance(value.type_signature, fw.StructType):
            return fw.to_value([self.tensors(part, scope) for part in value])
        element = value.type_signature.element
        if self.chance(0.3):
            summand = self.function(element, self.type([FLOAT, INT], 1), scope)
            return fw.sequence_sum(fw.sequence_map(summand, value))
        carry = self.type([FLOAT, VECTOR, INT], 1)
        step = self.function(fw.to_type((carry, element)), carry, scope)
        return fw.sequence_reduce(value, self.datum(carry), step)

    def function(self, parameter, result, scope):
        """A computation of this type, which may close over `scope`."""
        if fw.SequenceType not in parameter.kinds and self.chance(0.5):
            return fw.jax_computation(self.kernel(result), parameter)

        def closure(argument):
            both = [argument, self.pick(scope)] if scope and self.chance(0.6) else [argument]
            return fw.jax_computation(self.kernel(result))(self.tensors(fw.to_value(both), []))

        return fw.federated_computation(closure, parameter)

    def local(self, value, scope):
        """Some unplaced Value, made from `value`."""
        type_, result = value.type_signature, self.type([FLOAT, VECTOR, INT])
        match self.pick(["call", "call", "pack", "part", "rows", "twice", "curry", "add"]):
            case "pack":
                other = self.local(value, scope)
                return fw.to_value(self.pick(CONTAINERS)(other, self.pick([value, *scope])))
            case "part" if type_.leaves:
                return self.local(self.pick(_leaves(value)), [value, *scope])
            case "rows" if fw.SequenceType not in type_.kinds:
                return fw.jax_computation(self.rowwise(), type_)(value)
            case "rows" if type_ == BATCHES:
                return fw.sequence_map(self.rowwise(), value)
            case "twice":
                step = self.function(result, result, [value, *scope])
                twice = fw.federated_computation(lambda f, x: f(f(x)), step.type_signature, result)
                return twice(step, self.datum(result))
            case "curry":
                make = fw.federated_computation(lambda x: self.function(FLOAT, result, [x]), type_)
                return make(value)(0.5)
            case "add":
                once = self.function(type_, result, scope)
                return once(value) + once(value)
        return self.function(type_, result, scope)(value)

    def mapped(self, placed, operator=fw.federated_map):
        work = fw.federated_computation(lambda x: self.local(x, self.plain), _member(placed))
        return operator(work, placed)

    def some(self, pool):
        if self.chance(0.4):
            return self.recent(pool)
        return fw.federated_zip(self.pick(CONTAINERS)(self.recent(pool), self.pick(pool)))

    def made(self, result, pool):
        placed = self.some(pool)
        return fw.federated_map(self.function(_member(placed), result, self.plain), placed)

    def settled(self, pool):
        """All of `pool`, as tensors."""
        placed = fw.federated_zip(list(pool))
        settle = fw.federated_computation(lambda x: self.tensors(x, []), _member(placed))
        return fw.federated_map(settle, placed)

    def arrive(self, value):
        self.raising.append(value)
        (self.aggregated if self.one_round else self.server).append(value)
        if not self.one_round and self.chance(0.4):
            self.clients.append(fw.federated_broadcast(value))

    # The moves.

    def map_clients(self):
        self.clients.append(self.mapped(self.some(self.clients)))

    def map_server(self):
        self.server.append(self.mapped(self.some(self.server)))

    def map_all_equal(self):
        shared = fw.federated_broadcast(self.recent(self.server))
        self.clients.append(self.mapped(shared, fw.federated_map_all_equal))

    def unplaced(self):
        start = self.recent(self.plain) if self.plain else fw.to_value(self.datum(VECTOR))
        self.plain.append(self.local(start, self.plain))

    def broadcast(self):
        self.clients.append(fw.federated_broadcast(self.some(self.server)))

    def place(self):
        placement, pool = self.pick([(fw.SERVER, self.server), (fw.CLIENTS, self.clients)])
        if self.plain and self.chance(0.5):
            pool.append(fw.federated_value(self.recent(self.plain), placement))
        else:
            pool.append(fw.federated_eval(self.kernel_of_nothing(), placement))

    def kernel_of_nothing(self):
        kernel = self.kernel(self.type([FLOAT, INT]))
        return fw.jax_computation(lambda: kernel(()))

    def zip(self):
        pool = self.pick([self.server, self.clients])
        pool.append(self.pick(list(fw.federated_zip((self.some(pool), self.some(pool))))))

    def sum(self):
        self.arrive(fw.federated_sum(self.made(self.type([FLOAT, VECTOR, INT]), self.clients)))

    def mean(self):
        weight = self.made(INT, self.clients) if self.chance(0.5) else None
        self.arrive(fw.federated_mean(self.made(self.type([FLOAT, VECTOR]), self.clients), weight))

    def extreme(self):
        operator = self.pick([fw.federated_min, fw.federated_max])
        self.arrive(operator(self.made(self.type([FLOAT, VECTOR, INT]), self.clients)))

    def aggregate(self):
        """Composes affine maps modulo 101, which is associative but not commutative."""
        placed, carry = self.some(self.clients), fw.to_type(Pair(INT, INT))
        lift = self.function(_member(placed), carry, self.plain)

        @fw.jax_computation(carry, carry)
        def merge(f, g):
            return Pair(f.left * (g.left % 101) % 101, (f.right * g.left + g.right) % 101)

        odd = fw.jax_computation(lambda f: Pair(2 * f.left + 1, f.right), carry)
        add = fw.federated_computation(lambda f, x: merge(f, odd(lift(x))), carry, _member(placed))
        report = self.function(carry, self.type([FLOAT, INT]), self.plain)
        self.arrive(fw.federated_aggregate(placed, Pair(1, 0), add, merge, report))

    def collect(self):
        self.arrive(fw.federated_collect(self.some(self.clients)))

    def select(self):
        keys = self.made(fw.to_type("int32[2]"), self.clients)
        limit, table = (
            fw.federated_value(self.pick([8, 8, 8, 7]), fw.SERVER),
            self.some(self.server),
        )
        find = self.function(fw.to_type((_member(table), INT)), self.type([FLOAT, INT]), self.plain)
        self.clients.append(found := fw.federated_select(keys, limit, table, find))
        total = fw.federated_map(self.function(_member(found), FLOAT, []), found)
        self.arrive(fw.federated_sum(total))

    def stack(self):
        """Takes a vector apart, as only lowerings otherwise do, and stacks what its parts give."""
        pool, element = self.pick([self.server, self.clients]), self.type([FLOAT, VECTOR, INT], 1)

        @fw.federated_computation(VECTOR)
        def restack(vector):
            parts = fw.Value(bind(UNSTACK(vector._expression)))
            return fw.sequence_stack(fw.sequence_map(self.function(FLOAT, element, []), parts))

        pool.append(fw.federated_map(restack, self.made(VECTOR, pool)))

    def secure(self):
        placed = self.made(self.type([INT, fw.to_type("int32[2]")], 1), self.clients)
        operator, choices = self.pick([
            (fw.federated_secure_sum, [7, 7, 100, 6]),
            (fw.federated_secure_sum_bitwidth, [3, 3, 20]),
            (fw.federated_secure_modular_sum, [2, 5, 2**31]),
        ])  # fmt: skip
        each = values.build(_member(placed), lambda _: self.pick(choices))
        self.arrive(operator(placed, each if self.chance(0.5) else self.pick(choices)))

    def entropy(self):
        placement, pool = self.pick([(fw.SERVER, self.server), (fw.CLIENTS, self.clients)])
        if self.chance(0.4):
            fw.federated_entropy(self.pick([fw.SERVER, fw.CLIENTS]))
        pool.append(fw.federated_entropy(placement, self.pick([(2,), (), (3, 2)])))

    def clip(self, pool):
        """A number, or a Value between 0.5 and 2.5."""
        if self.chance(0.5):
            return self.pick([0.5, 2.0])
        return fw.federated_map(lambda x: x + 1.5, self.made(FLOAT, pool))

    def over_clients(self):
        value = self.made(self.type([FLOAT, VECTOR, INT], 1), self.clients)
        clip, noise = self.clip(self.server), self.pick([0.0, 0.5, 1.0])
        match self.pick(["plain", "secure", "noised", "claimed"]):
            case "noised":
                total, _ = operators.noised(fw.federated_sum(value), clip, OverClients(noise))
                total = fw.federated_map(lambda wide: jax.tree.map(jnp.float32, wide), total)
            case "claimed":
                total = operators.claimed(fw.federated_sum(value), epsilon=1, delta=0, reason="so")
            case kind:
                total = fw.privacy.sum_over_clients(
                    value, clip=clip, noise_multiplier=noise, secure=kind == "secure"
                )
        self.arrive(total)

    def over_units(self):
        parts = [part for value in self.clients for part in _leaves(value)]
        if not (cohorts := [part for part in parts if _member(part) == BATCHES]):
            self.over_clients()
            return
        rows, value = self.pick(cohorts), self.type([FLOAT, VECTOR], 1)
        carry = self.made(self.type([FLOAT, VECTOR, INT], 1), self.clients)
        options = {
            "clip": self.clip(self.clients),
            "noise_multiplier": self.pick([0.0, 0.5]),
            "sampling_rate": self.pick([0.5, 1.0]),
            "unit": self.pick([None, "y"]),
            "max_rows": 2,
        }

        def local(result, *parameters):
            return self.function(fw.to_type(parameters), result, self.plain)

        if self.chance(0.4):
            each = local(value, BATCHES.element, _member(carry))
            own = fw.privacy.sum_over_units(rows, each, given=carry, **options)
        else:
            each = local(value, _member(carry), BATCHES.element, "uint32[2]")
            update = local(_member(carry), _member(carry), value)
            own = fw.privacy.reduce_over_units(rows, carry, each, update, steps=2, **options)
        self.clients.append(own)
        self.arrive(fw.federated_sum(own))

    def client_index(self):
        self.clients.append(fw.federated_client_index())

    def nested(self):
        """Calls an inner computation twice on one argument: draws differ, and all else merges."""
        placed = self.recent(self.clients)

        @fw.federated_computation(placed.type_signature)
        def inner(argument):
            child = Builder(self.rng, self.one_round, ["nested", *{*self.MOVES} - {*self.moves}])
            child.plain, child.server = list(self.plain), list(self.server)
            child.clients = [self.pick(self.clients), argument]
            child.run(2)
            return child.clients[-1], child.raising

        for _ in range(2):
            result, raising = inner(placed)
            self.clients.append(result)
            for value in raising:
                self.arrive(value)
