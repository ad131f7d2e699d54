"""How a Python function's parameters become a computation's one, and polymorphism."""

import collections
import functools

import numpy as np
import pytest

import fedweave as fw
from tests.language.checks import refused, run


@pytest.fixture(autouse=True)
def reference():
    with fw.using(fw.backends.Reference()):
        yield


@pytest.fixture(params=["federated", "jax", "python"])
def define(request):
    if request.param == "python":
        return functools.partial(fw.python_computation, result=(int, int))
    return getattr(fw, f"{request.param}_computation")


def pair(a, b):
    """Both."""
    return a, b


@pytest.mark.parametrize(
    "types",
    [
        (int, int),
        ("<int32,int32>",),
        ("<a=int32,b=int32>",),
        ([int, int],),
        ({"b": int, "a": int},),
    ],
)
def test_several_parameters_become_one_struct_named_after_them(define, types):
    for computation in (define(pair, *types), define(*types)(pair)):
        assert str(computation.type_signature) == "(<a=int32,b=int32> -> <int32,int32>)"
        assert computation(1, 2) == computation(1, b=2) == computation(b=2, a=1) == (1, 2)
        assert computation((1, 2)) == computation({"b": 2, "a": 1}) == (1, 2)
        assert (computation.__name__, computation.__doc__) == ("pair", "Both.")


def test_a_struct_is_unpacked_by_name_in_any_order(define):
    computation = define(pair, collections.OrderedDict(b=int, a=int))
    assert computation(1, 2) == computation(1, b=2) == (1, 2)


@pytest.mark.parametrize(
    "types", [("<a=int32,c=int32>",), ("<a=int32,int32>",), ("<int32>",), (int,), (int,) * 3]
)
def test_a_mismatch_or_a_mix_is_an_error(define, types):
    with refused(TypeError, "pair(a, b) cannot take", "Give a type", line="define(pair"):
        define(pair, *types)


def test_several_types_for_one_parameter_become_one_struct(define):
    computation = define(lambda both: (both[1], both[0]), int, int)
    assert str(computation.type_signature.parameter) == "<int32,int32>"
    assert computation(1, 2) == computation((1, 2)) == computation(both=(1, 2)) == (2, 1)


def test_no_parameter(define):
    for computation in (define(lambda: (1, 2)), define()(lambda: (1, 2))):
        assert str(computation.type_signature) == "( -> <int32,int32>)"
        assert computation() == (1, 2)
    with refused(TypeError, "takes no argument"):
        computation(1)
    with refused(TypeError, "cannot take int32"):
        define(lambda: (1, 2), int)


def test_defaults(define):
    def given(a, b=7):
        return a, b

    assert define(given, int)(1) == define(given)(1) == define(given, int, int)(1) == (1, 7)
    assert define(given, int, int)(a=1) == define(given, {"a": int, "b": int})(1) == (1, 7)
    assert define(given, int, int)(1, 2) == define(given)(1, b=2) == (1, 2)
    assert define(lambda a=3: (a, a), int)() == define(lambda a=3: (a, a))() == (3, 3)


def test_varargs_and_keyword_only_parameters(define):
    assert define(lambda *xs: xs, int, int)(1, 2) == define(lambda *xs: xs)(1, 2) == (1, 2)
    assert define(lambda *xs: xs * 2)(1) == define(lambda *xs: xs * 2, int)(1) == (1, 1)
    assert define(lambda a, *xs: (a, xs[-1]))(1, 5, 2) == (1, 2)
    assert define(lambda a, *, b: (a, b))(1, b=2) == (1, 2)
    assert define(lambda a, *, b: (a, b), int, int)(1, b=2) == (1, 2)
    assert define(lambda a, *, b: (a, b), "<a=int32,b=int32>")(1, b=2) == (1, 2)
    assert define(lambda **named: (named["a"], named["b"]))(b=2, a=1) == (1, 2)
    assert define(lambda a, b, /: (a, b), "<a=int32,b=int32>")(1, 2) == (1, 2)


def test_any_callable_will_do(define):
    class Pairs:
        def __call__(self, a, b):
            return a, b

    for fn in (Pairs(), Pairs().__call__, functools.partial(lambda _, a, b: (a, b), 0)):
        assert define(fn, int, int)(1, 2) == define(fn)(1, 2) == (1, 2)


@pytest.mark.parametrize(
    ("args", "kwargs"), [((), {}), ((1,), {}), ((1, 2, 3), {}), ((1,), {"a": 2}), ((1,), {"c": 2})]
)
def test_wrong_calls_are_refused(define, args, kwargs):
    for computation in (define(pair, int, int), define(pair)):
        with refused(TypeError, line="computation(*args"):
            computation(*args, **kwargs)


def test_keyword_calls_while_tracing():
    inner = fw.jax_computation(lambda a, b: a - b, int, int)
    assert run(lambda x: inner(b=x, a=10), int, 3) == 7


@pytest.mark.parametrize("decorator", [fw.federated_computation, fw.jax_computation])
def test_a_polymorphic_function_is_traced_once_for_each_type(decorator):
    traces = []

    @decorator
    def add(a, b):
        traces.append(1)
        return a + b

    concrete = add.for_types(int, int)
    assert str(concrete.type_signature) == "(<a=int32,b=int32> -> int32)"
    assert add.for_types("<int32,int32>") is add.for_types("int32", np.int32) is concrete
    fw.federated_computation(lambda x: add(x, b=x), int)
    assert len(traces) == 1
    add.for_types(float, float)
    assert len(traces) == 2
    assert add(1, 2).dtype == "int32" and add(0.5, 2.0).dtype == "float32"
    with refused(AttributeError, "polymorphic", ".for_types"):
        _ = add.type_signature


def test_a_polymorphic_computation_is_one_but_cannot_stand_where_a_type_is_needed():
    @fw.federated_computation
    def same(x):
        """Gives it back."""
        return x

    assert isinstance(same, fw.Computation)
    assert (same.__name__, same.__doc__) == ("same", "Gives it back.")
    assert str(same) == "<polymorphic computation same>"
    with refused(TypeError, "next must be a computation with declared types"):
        fw.IterativeProcess(fw.federated_computation(lambda: 0), same)
    with refused(TypeError, "nothing here shows the type of the argument of same"):
        fw.to_value(same)


def test_a_computation_with_declared_types_is_its_own_for_those_types():
    add = fw.jax_computation(lambda a, b: a + b, "int32[?]", int)
    assert add.for_types("int32[3]", int) is add.for_types("<int32[?],int32>") is add
    with refused(TypeError, "expected int32, found float32"):
        add.for_types("int32[3]", float)


def test_a_polymorphic_call_takes_a_result_at_the_clients():
    at_clients = run(lambda x: x, "{int32}@CLIENTS", [1, 2])
    assert fw.federated_computation(fw.federated_sum)(at_clients) == 3


def test_what_cannot_be_a_computation():
    with refused(TypeError, "no value has that type"):
        fw.federated_computation(lambda x: x, "T")
    with refused(TypeError, "Expected a Python function"):
        fw.jax_computation(int)(3)
    with refused(TypeError, "returns nothing", line="lambda x: None"):
        fw.federated_computation(lambda x: None, int)
