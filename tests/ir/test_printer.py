import numpy as np

import fedweave as fw


def test_calls_are_bound_in_order():
    twice = fw.federated_computation(lambda f, x: f(f(x)), "(int32 -> int32)", int)
    assert str(twice) == "(arg -> (let v0=arg.f(arg.x),v1=arg.f(v0) in v1))"


def test_operators_kernels_and_constants():
    def double(x):
        return 2 * x

    @fw.federated_computation
    def program():
        mapped = fw.federated_map(double, fw.federated_value(1.5, fw.SERVER))
        return {"a b": mapped, "c": ("it's", np.eye(2, dtype=bool), np.zeros(9))}

    assert str(program) == (
        "( -> (let v0=federated_value[SERVER](1.5),v1=federated_map(<double,v0>) in "
        '<"a b"=v1,c=<"it\'s",[[True,False],[False,True]],constant(float64[9])>>))'
    )


def test_nested_functions_have_their_own_parameters():
    def outer(x):
        inner = fw.federated_computation(lambda y: (x[0], y), int)
        assert str(inner) == "(arg -> <outer0[0],arg>)"
        return inner

    assert str(fw.federated_computation(outer, "<int32>")) == "(arg -> (arg1 -> <arg[0],arg1>))"


def test_a_shared_function_is_printed_once_at_any_depth():
    step = fw.federated_computation(lambda x: x, int)
    step = fw.federated_computation(lambda x: step(step(x)), int)
    assert str(step) == "(arg -> (let v0=f0:(arg1 -> arg1)(arg),v1=f0(v0) in v1))"
    for _ in range(1200):
        step = fw.federated_computation(lambda x, inner=step: inner(inner(x)), int)
    assert len(str(step)) < 100_000
