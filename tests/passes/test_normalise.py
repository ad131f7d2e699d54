import pytest
from hypothesis import given, settings

import fedweave as fw
from fedweave.ir.checker import check
from fedweave.ir.expressions import (
    Block,
    Call,
    Intrinsic,
    Kernel,
    Lambda,
    Literal,
    Selection,
    Tuple,
    Variable,
    walk,
)
from fedweave.passes.normalise import normalise
from tests.programs import assert_same, programs

double = fw.jax_computation(lambda x: 2 * x, "int32")
negate = fw.jax_computation(lambda x: -x, "int32")


def calls(computation):
    found = [e for e in walk(normalise(computation._expression)) if isinstance(e, Call)]
    return [call.function for call in found]


def assert_flat(expression):
    """Nothing is called but in a block at the top of a function."""
    match expression:
        case Lambda(_, Block(bindings, result)):
            for _, call in bindings:
                assert isinstance(call.function, Kernel | Intrinsic)
                assert_flat(call.argument)
            assert_flat(result)
        case Lambda(_, body):
            assert_flat(body)
        case Tuple(elements):
            for element in elements:
                assert_flat(element)
        case Selection(source):
            assert isinstance(source, Variable | Selection)
            assert_flat(source)
        case _:
            assert isinstance(expression, Variable | Literal | Kernel | None)


@settings(max_examples=40)
@given(programs())
def test_the_form_is_well_typed_flat_and_final(program):
    once = normalise(program.computation._expression)
    check(once)
    assert_flat(once)
    assert once.type == program.computation.type_signature
    assert str(normalise(once)) == str(once)


@settings(max_examples=15)
@given(programs())
def test_the_meaning_is_kept(program):
    normal = fw.Computation(normalise(program.computation._expression))
    assert_same(program.outcome(normal, fw.backends.Reference()), program.expected())


def test_equal_calls_merge_across_functions_and_literals():
    inner = fw.federated_computation(lambda x: double(x), "int32")
    outer = fw.federated_computation(lambda x: (double(x), inner(x), double(7), inner(7)), "int32")
    assert calls(outer) == [double._expression] * 2
    assert outer(1) == (2, 2, 14, 14)


def test_equal_closures_merge():
    @fw.federated_computation("{int32}@CLIENTS", "int32")
    def outer(xs, shift):
        make = fw.federated_computation(
            lambda y: fw.federated_computation(lambda x: x + y, "int32"), "int32"
        )
        return [fw.federated_sum(fw.federated_map(make(shift), xs)) for _ in range(2)]

    names = [function.name for function in calls(outer) if isinstance(function, Intrinsic)]
    assert names == ["federated_map", "federated_sum"]


def test_dead_calls_go():
    @fw.federated_computation("int32", "{int32}@CLIENTS")
    def wasteful(x, xs):
        fw.federated_sum(fw.federated_map(negate, xs))
        return fw.to_value((negate(x), double(x)))[1]

    assert calls(wasteful) == [double._expression]


def test_draws_never_merge_and_stay_if_unused():
    draw = fw.federated_computation(lambda: fw.federated_entropy(fw.SERVER))
    last = fw.federated_computation(lambda: [draw(), draw(), draw()][-1])
    assert [function.name for function in calls(last)] == ["federated_entropy"] * 3


@pytest.mark.parametrize("doubling", [False, True])
def test_functions_as_values_compose_to_any_depth(doubling):
    type_ = fw.to_type("(int32 -> int32)")

    @fw.federated_computation(type_, type_)
    def compose(f, g):
        return fw.federated_computation(lambda x: f(x) + g(x), "int32")

    @fw.federated_computation("int32")
    def deep(x):
        f = negate
        for _ in range(2000):
            f = compose(f, f if doubling else negate)
        return f(x)

    assert len(calls(deep)) == 2001
