import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedweave as fw
from tests.language.checks import assert_same, refused, run

INTS, FLOATS = "{int32}@CLIENTS", "{float32}@CLIENTS"


def test_placing(backend):
    @fw.federated_computation("int32@SERVER")
    def place(x):
        sent = fw.federated_broadcast({"x": x, "y": fw.federated_value(2, fw.SERVER)})
        return (
            fw.federated_map(lambda x: -x, x),
            fw.federated_map_all_equal(lambda x, y: x * y, sent),
            fw.federated_map(lambda x, k: x + k, (sent.x, fw.federated_client_index())),
            fw.federated_eval(lambda: 7, fw.SERVER),
            fw.federated_eval(lambda: 7, fw.CLIENTS),
            fw.federated_sum(fw.federated_value(1, fw.CLIENTS)),
        )

    assert str(place.type_signature.result) == (
        "<int32@SERVER,int32@CLIENTS,{int32}@CLIENTS,int32@SERVER,{int32}@CLIENTS,int32@SERVER>"
    )
    with fw.using(num_clients=3):
        assert place(5) == (-5, 10, [5, 6, 7], 7, [7, 7, 7], 3)
    with refused(ValueError, "num_clients", line="place(5)"):
        place(5)


@pytest.mark.parametrize(
    ("dtype", "fitting", "unfit"),
    [
        ("int8", [[127, 127, -127], [-128]], [[127, 1], [-128, -1]]),
        ("int32", [[2**31 - 1] * 3 + [-(2**31)] * 2], [[2**31 - 1] * 2 + [2], [-(2**31), -1]]),
        ("uint32", [[2**32 - 2, 1]], [[2**32 - 1, 1]]),
        ("int64", [[2**63 - 1, 5, -5], [-(2**63), -1, 1]], [[2**63 - 1, 1], [-(2**63)] * 2]),
        ("uint64", [[2**64 - 2, 1]], [[2**63, 2**63]]),
    ],
)
def test_an_integer_sum_raises_exactly_when_its_total_does_not_fit(dtype, fitting, unfit, backend):
    over_clients = fw.federated_computation(lambda x: fw.federated_sum(x), fw.at_clients(dtype))
    in_sequence = fw.federated_computation(lambda x: fw.sequence_sum(x), f"{dtype}*")
    for total in (over_clients, in_sequence):
        for numbers in [*fitting, []]:
            assert (total(numbers).dtype, int(total(numbers))) == (dtype, sum(numbers))
        for numbers in unfit:
            with refused(ValueError, f"does not fit in {dtype}", line="_sum(x)"):
                total(numbers)


def test_sums_of_other_numbers(backend):
    type_ = fw.at_clients({"half": "bfloat16", "z": "complex64", "none": None})
    found = run(fw.federated_sum, type_, [{"half": 1, "z": 1j, "none": None}] * 512)
    assert found == {"half": 512, "z": 512j, "none": None}


def test_mean(backend):
    mean = fw.federated_computation(
        lambda x, n: fw.federated_mean({"x": x}, weight=n), "{float32[2]}@CLIENTS", INTS
    )
    assert mean([[1, 2], [5, 6]], [3, 1])["x"].tolist() == [2, 3]
    for arguments in [([], []), ([[1, 2]] * 2, [1, -1])]:
        with refused(ValueError, "total weight is zero", line="federated_mean"):
            mean(*arguments)
    assert run(lambda x: fw.federated_mean((x, x + x)), FLOATS, [1, 2]) == (1.5, 3)


def test_min_and_max(backend):
    both = fw.federated_computation(
        lambda x: (fw.federated_min(x), fw.federated_max(x)), "{float32[3]}@CLIENTS"
    )
    found = both([[1, np.inf, 0], [-2, np.inf, np.nan]])
    np.testing.assert_array_equal(found, [[-2, np.inf, np.nan], [1, np.inf, np.nan]])
    with refused(ValueError, "no clients"):
        both([])


def test_aggregate_keeps_the_order_and_may_grow(backend):
    def gather(x):
        return fw.federated_aggregate(
            x,
            np.zeros(0, "int32"),
            fw.jax_computation(lambda seen, n: jnp.append(seen, n), "int32[?]", int),
            lambda one, other: jnp.concatenate([one, other]),
            lambda seen: seen * 10,
        )

    gather = fw.federated_computation(gather, INTS)
    assert str(gather.type_signature.result) == "int32[?]@SERVER"
    assert gather([3, 1, 2]).tolist() == [30, 10, 20] and gather([]).tolist() == []


def test_secure_sums_take_one_parameter_or_one_for_each_tensor(backend):
    type_ = fw.at_clients(collections.OrderedDict(b="int32[2]", a="int64"))

    @fw.federated_computation(type_, int)
    def sums(x, bits):
        return [
            fw.federated_secure_sum(x, {"a": 2**40, "b": 7}),
            fw.federated_secure_sum_bitwidth(x, (bits, 41)),
            fw.federated_secure_modular_sum(x, 5),
        ]

    found = sums([([7, 0], 2**40), ([7, 1], 2**40)], 3)
    assert [(each["b"].tolist(), each["a"]) for each in found] == [
        *[([14, 1], 2**41)] * 2,
        ([4, 1], 2**41 % 5),
    ]
    assert [each["a"] for each in sums([], 3)] == [0, 0, 0]
    for member, bits, phrase in [
        (([8, 0], 0), 4, "value.b lies outside [0, max_input]"),
        (([0, 0], 2**40 + 1), 3, "value.a lies outside [0, max_input]"),
        (([0, -1], 0), 3, "value.b lies outside"),
        (([4, 0], 0), 2, "value.b lies outside [0, 2**bitwidth - 1]"),
        (([0, 0], 0), -1, "the bitwidth for value.b must lie in [0, 64]"),
    ]:
        with refused(ValueError, phrase, line="federated_secure_sum"):
            sums([([1, 1], 1), member], bits)


def test_a_secure_total_that_does_not_fit_raises(backend):
    with refused(ValueError, "does not fit in int8"):
        run(lambda x: fw.federated_secure_sum(x, 100), "{int8}@CLIENTS", [100, 100])


@pytest.mark.parametrize(
    ("dtype", "modulus", "numbers"),
    [
        ("int32", 2**31, [2**31 - 1, 2**31 - 1, -(2**31), -7]),
        ("uint64", 2**64 - 1, [2**64 - 1, 2**64 - 2, 2**64 - 3]),
    ],
)
def test_a_modular_sum_wraps(dtype, modulus, numbers, backend):
    found = run(
        lambda x: fw.federated_secure_modular_sum(x, modulus), fw.at_clients(dtype), numbers
    )
    assert (found.dtype, int(found)) == (dtype, sum(numbers) % modulus)


def test_a_modulus_must_suit_the_dtype(backend):
    total = fw.federated_computation(fw.federated_secure_modular_sum, "{uint8}@CLIENTS", int)
    assert total([255, 2], 256) == 1
    for modulus in (0, 257):
        with refused(ValueError, "must lie in [1, 256]"):
            total([1], modulus)


def test_collect_gives_the_server_a_sequence(backend):
    def collect(x):
        raw = fw.federated_collect({"x": x})
        assert str(raw.type_signature) == "<x=int32>*@SERVER"
        return raw, fw.sequence_reduce(raw, 0, lambda n, each: 10 * n + each["x"])

    collect = fw.federated_computation(collect, INTS)
    assert collect([3, 1, 2]) == ([{"x": 3}, {"x": 1}, {"x": 2}], 312)
    assert collect([]) == ([], 0)


def test_select(backend):
    @fw.federated_computation("{int32[2]}@CLIENTS", "int32@SERVER", "float32[3]@SERVER")
    def select(keys, max_key, table):
        return fw.federated_select(keys, max_key, table, lambda table, key: table[key])

    assert select([[2, 0], [1, 1]], 3, [10, 20, 30]) == [[30, 10], [20, 20]]
    for key in (-1, 3):
        with refused(ValueError, "outside [0, max_key)", line="federated_select"):
            select([[0, 0], [0, key]], 3, [10, 20, 30])


@pytest.mark.parametrize("placed", ["%s", "%s@SERVER", "{%s}@CLIENTS"])
def test_sequences_plain_and_placed(placed, backend):
    def use(numbers, start):
        halves = fw.sequence_map(lambda n: n / 2, numbers)
        assert str(halves.type_signature) == placed % "float32*"
        digits = [fw.sequence_reduce(numbers, zero, lambda a, n: 10 * a + n) for zero in (9, start)]
        return halves, fw.sequence_sum(halves), *digits

    each = (lambda x: [x]) if placed.startswith("{") else (lambda x: x)
    found = run(use, [placed % "int32*", placed % "int32"], each([1, 2]), each(3))
    assert found == tuple(map(each, ([0.5, 1], 1.5, 912, 312)))


def test_a_zero_takes_the_type_that_the_step_declares(backend):
    add = fw.jax_computation(lambda a, b: a + b, "float64[2]", "float64")
    assert_same(
        run(lambda x: fw.sequence_reduce(x, [0, 1], add), "float64*", [0.1]), np.array([0.1, 1.1])
    )


def test_sequences_of_sequences(backend):
    found = run(lambda x: fw.sequence_map(fw.sequence_sum, x), "int32**", [[1, 2], [], [3]])
    assert found == [3, 0, 3]


def test_entropy(backend):
    @fw.federated_computation
    def draw():
        bits = [fw.federated_entropy(fw.CLIENTS) for _ in range(2)]
        normal = fw.federated_map(lambda b: jax.random.normal(jax.random.wrap_key_data(b)), bits[0])
        return bits, fw.federated_entropy(fw.SERVER, [3]), normal

    def flat():
        bits, server, normal = draw()
        assert (server.dtype, server.shape, len(set(normal))) == ("uint32", (3,), 2)
        return [*np.ravel(bits), *server]

    with fw.using(num_clients=2):
        assert len({*flat(), *flat()}) == 22
        with fw.using(seed=1):
            first, second = flat(), flat()
        with fw.using(fw.backends.Reference(), seed=1, step=1):
            assert flat() == second != first


@pytest.mark.parametrize(
    ("use", "phrase"),
    [
        (lambda x: fw.federated_broadcast(x.ints), "expected int32@SERVER, found {int32}@CLIENTS"),
        (lambda x: fw.federated_broadcast(1), "federated_value(value, fw.SERVER)"),
        (lambda x: fw.federated_value(x.server, fw.CLIENTS), "federated_broadcast"),
        (lambda x: fw.federated_value(1, "SERVER"), "fw.SERVER or fw.CLIENTS"),
        (lambda x: fw.federated_eval(lambda n: n, fw.SERVER), "cannot take no argument"),
        (lambda x: fw.federated_map(abs, 1), "needs no map"),
        (lambda x: fw.federated_map(x.ints, lambda n: n), "Check the order"),
        (lambda x: fw.federated_map(3, x.ints), "expected a function, found int32"),
        (lambda x: fw.federated_map(max, (x.ints, x.server)), "value[1]: expected {int32}@CLIENTS"),
        (lambda x: fw.federated_map(max, {"n": x.ints, "k": 1}), "value.k"),
        (lambda x: fw.federated_map_all_equal(abs, x.ints), "Use federated_map"),
        (lambda x: fw.federated_zip(()), "a struct of placed values"),
        (lambda x: fw.federated_sum(x.server), "federated_broadcast"),
        (lambda x: fw.federated_sum(x.mixed), "value.flag: expected numbers, found bool"),
        (lambda x: fw.federated_sum(x.mixed.word), "found str"),
        (lambda x: fw.federated_sum(x.mixed.rows), "a known shape"),
        (lambda x: fw.federated_sum(x.data), "found int32*"),
        (lambda x: fw.federated_mean(x.ints), "expected floats, found int32"),
        (lambda x: fw.federated_mean(x.mixed.rows), "a known shape"),
        (lambda x: fw.federated_mean(x.floats, x.mixed.rows), "one number for each client"),
        (lambda x: fw.federated_min(x.mixed.rows), "a known shape"),
        (lambda x: fw.federated_secure_sum(x.floats, 1), "expected integers"),
        (lambda x: fw.federated_secure_sum(x.ints, 1.5), "max_input: expected integers"),
        (lambda x: fw.federated_secure_sum(x.ints, x.server), "an unplaced integer"),
        (lambda x: fw.federated_secure_sum([x.ints] * 2, [1] * 3), "max_input"),
        (lambda x: fw.federated_select(x.ints, x.server, x.server, lambda t, k: t), "int32 vector"),
        (lambda x: fw.federated_entropy(fw.CLIENTS, [None]), "known sizes"),
        (lambda x: fw.sequence_map(abs, x.ints), "expected a sequence"),
        (lambda x: fw.sequence_reduce(x.data, x.server, lambda a, b: a), "federated_broadcast"),
        (
            lambda x: fw.sequence_reduce(x.data, 0, lambda a, b: a / b),
            "op's result: expected int32",
        ),
        (lambda x: fw.federated_aggregate(x.ints, 0, jnp.add, jnp.divide, abs), "merge's result"),
    ],
)
def test_ill_typed_uses(use, phrase):
    mixed = "{<flag=bool,word=str,rows=float32[?]>}@CLIENTS"
    parts = {"ints": INTS, "floats": FLOATS, "server": "int32@SERVER", "data": "{int32*}@CLIENTS"}
    with refused(TypeError, phrase, line="lambda x"):
        fw.federated_computation(use, {**parts, "mixed": mixed})
