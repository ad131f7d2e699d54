import dataclasses
import inspect
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedweave as fw
from fedweave.compiler import (
    MapReduceForm,
    MergeableForm,
    called_intrinsics,
    fuse,
    join_split,
    split_by_intrinsics,
    to_call_dominant,
    to_map_reduce_form,
    to_mergeable_form,
)
from fedweave.ir.expressions import Kernel

PARTS = ["initialize", "prepare", "work", "zero", "accumulate", "merge", "report", "update"]
DATA = [3, 1, 4, 1, 5]
double = fw.jax_computation(lambda x: x * 2)


def process(body, state=7):
    start = fw.federated_computation(lambda: fw.federated_value(state, fw.SERVER))
    types = start.type_signature.result, "{int32}@CLIENTS"
    return fw.IterativeProcess(start, fw.federated_computation(body, *types))


def assert_close(found, expected):
    found, expected = jax.tree.leaves(found), jax.tree.leaves(expected)
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-5, atol=1e-6)


def no_broadcast(state, data):
    return state + fw.federated_sum(data), fw.federated_max(data)


def only_secure(state, data):
    return state, fw.federated_secure_sum(data + fw.federated_broadcast(state), 100)


def no_aggregation(state, data):
    return state + 1, state


def everything(state, data):
    pair = fw.federated_zip({"a": data, "b": fw.federated_map(double, data)})
    return state + fw.federated_sum(data), {
        "bounded": fw.federated_secure_sum(pair, {"b": 10, "a": 5}),
        "again": fw.federated_secure_sum(data, 6),
        "bits": fw.federated_secure_sum_bitwidth(data, 3),
        "wrapped": fw.federated_secure_modular_sum(data, 5),
    }


def nested_broadcasts(state, data):
    received = {"p": (fw.federated_broadcast(state + 1),), "q": fw.federated_broadcast(state)}
    scaled = fw.federated_map(lambda own, x: own["p"][0] * x + own["q"], (received, data))
    return state, fw.federated_sum(scaled)


ROUNDS = [no_broadcast, only_secure, no_aggregation, everything, nested_broadcasts]


def two_phases(state, data):
    total = fw.federated_sum(data)  # the aggregate
    again = fw.federated_broadcast(total)  # the broadcast
    return state, fw.federated_max(again + data)


def test_call_dominant_form_inlines_merges_and_drops():
    @fw.federated_computation("{int32}@CLIENTS")
    def program(data):
        total = fw.federated_computation(lambda x: fw.federated_sum(x))
        fw.federated_max(data)
        return total(data), total(data)

    flat = to_call_dominant(program)
    assert str(flat) == "(arg -> (let v0=federated_sum(arg) in <v0,v0>))"
    assert flat(data=DATA) == (14, 14)
    assert called_intrinsics(program) == {"federated_sum"}


def test_fuse_makes_one_kernel(backend):
    @fw.federated_computation({"x": "float32[?]"}, "float32")
    def program(given, shift):
        return {"twice": double(double(given["x"])), "shifted": shift + 1.0, "same": shift, "k": 3}

    fused = fuse(program)
    assert isinstance(fused._expression, Kernel)
    assert fused.type_signature == program.type_signature
    assert_close(fused({"x": [1.0, 2.0]}, shift=5.0), program({"x": [1.0, 2.0]}, 5.0))
    inlined = fw.jax_computation(lambda x: fused({"x": x}, 1.0)["twice"].sum())
    assert inlined(np.ones(3, np.float32)) == 12


def test_fuse_joins_what_lies_between_host_kernels(backend):
    host = fw.python_computation(lambda x: x + 1, "int32", result="int32", name="host")
    fused = fuse(
        fw.federated_computation(lambda x: double(double(host(double(double(x))))), "int32")
    )
    assert [str(fused).count(name + "(") for name in ("fused", "host")] == [2, 1]
    assert fused(1) == 20


def test_fuse_refuses_placements():
    with pytest.raises(TypeError, match="Only an unplaced computation"):
        fuse(process(no_broadcast).next)


@pytest.mark.parametrize("body", ROUNDS)
def test_every_form_has_a_way_back(body, backend):
    original = process(body)
    expected = original.next(7, DATA)
    back = to_map_reduce_form(original).as_process()
    assert back.next.type_signature == original.next.type_signature
    assert back.next(back.initialize(), DATA) == expected
    secure = {name for name in called_intrinsics(original.next) if "secure" in name}
    form = to_mergeable_form(original.next)
    assert secure <= called_intrinsics(back.next) & called_intrinsics(form.up_to_merge)
    assert form.as_computation()(state=7, data=DATA) == expected
    assert form.run(7, DATA, backends=[backend] * 7) == expected
    for names in (["federated_broadcast"], ["federated_aggregate", "federated_sum", *secure]):
        assert join_split(*split_by_intrinsics(original.next, names))(7, DATA) == expected


def test_the_parts_of_a_map_reduce_form_run_a_round():
    form = to_map_reduce_form(process(everything))
    assert (form.server_state_label, form.client_data_label) == ("state", "data")
    assert all(isinstance(getattr(form, name)._expression, Kernel) for name in PARTS)
    assert jax.tree.leaves(form.secure_sum_max_input()) == [5, 10, 6]
    assert jax.tree.leaves(form.secure_sum_bitwidth()) == [3]
    state = form.initialize()
    plain, secure = zip(*(form.work(x, form.prepare(state)) for x in DATA), strict=True)
    halves = [form.accumulate(form.zero(), value) for value in plain]
    total = form.merge(
        form.merge(halves[0], halves[1]), form.merge(halves[2], form.merge(*halves[3:]))
    )
    summed = jax.tree.map(lambda *terms: sum(terms), *secure)
    wrapped = jax.tree.map(np.mod, summed.modulus, form.secure_modular_sum_modulus())
    summed = {"max_input": summed.max_input, "bitwidth": summed.bitwidth, "modulus": wrapped}
    assert form.update(state, (form.report(total), summed)) == process(everything).next(7, DATA)
    with pytest.raises(ValueError, match="outside"):
        form.work(6, form.prepare(state))


def test_fed_avg_through_each_form(fed_avg, cohort, trained, tmp_path):
    form = to_map_reduce_form(fed_avg)
    back = form.as_process()
    assert_close(back.next(back.initialize(), cohort), trained)
    fw.save(back, tmp_path / "fused.fw")
    assert_close(fw.load(tmp_path / "fused.fw").next(back.initialize(), cohort), trained)
    backends = [fw.backends.Compiled(1), fw.backends.Reference()] * 3
    assert_close(
        to_mergeable_form(fed_avg.next).run(back.initialize(), cohort, backends=backends), trained
    )
    halves = split_by_intrinsics(fed_avg.next, ["federated_sum"])
    assert_close(join_split(*halves)(back.initialize(), cohort), trained)


def test_parts_take_draws_as_one_more_argument(backend):
    def noisy(state, data):
        fw.federated_entropy(fw.CLIENTS)  # unused, but it has a number
        shared, own = fw.federated_entropy(fw.SERVER, ()), fw.federated_entropy(fw.CLIENTS, (1,))
        received = fw.federated_broadcast(shared)
        return state, (shared, fw.federated_max((received, own, fw.federated_client_index())))

    form = to_map_reduce_form(process(noisy))
    assert str(form.prepare.type_signature.parameter) == "<state=int32,draws=<entropy_1=uint32>>"
    assert str(form.work.type_signature.parameter[2]) == "<entropy_2=uint32[1],client_index=int32>"
    outcomes = []
    mergeable = to_mergeable_form(process(noisy).next)
    for run in (
        process(noisy).next,
        form.as_process().next,
        lambda *x: mergeable.run(*x, backends=[backend] * 2),
    ):
        with fw.using(seed=5, step=2):
            outcomes.append([leaf.tolist() for leaf in jax.tree.leaves(run(7, DATA))])
    assert outcomes[0] == outcomes[1] == outcomes[2]
    assert outcomes[0][1] == outcomes[0][2]


def test_a_broadcast_of_an_aggregate_runs_but_has_no_one_phase_form(backend):
    assert process(two_phases).next(7, DATA) == (7, 19)
    with pytest.raises(TypeError, match="2 phases") as caught:
        to_map_reduce_form(process(two_phases))
    first = inspect.getsourcelines(two_phases)[1]
    assert f"federated_sum is at {__file__}:{first + 1}" in str(caught.value)
    assert f"federated_broadcast is at {__file__}:{first + 2}" in str(caught.value)
    with pytest.raises(TypeError, match=r"federated_max depends on the result of federated_sum"):
        to_mergeable_form(process(two_phases).next)
    with pytest.raises(
        TypeError, match="federated_broadcast depends on the result of federated_sum"
    ):
        split_by_intrinsics(process(two_phases).next, ["federated_sum", "federated_broadcast"])


def shared_work_on_an_aggregate(state, data):
    total = fw.federated_broadcast(fw.federated_sum(data))
    return state, fw.federated_max(data + (total + total))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (shared_work_on_an_aggregate, "federated_broadcast depends on the result of federated_sum"),
        (lambda state, data: (state, data), "one output, at the server"),
        (lambda state, data: (state, fw.federated_collect(data)), "cannot federated_collect"),
    ],
)
def test_what_a_map_reduce_form_refuses(body, message):
    with pytest.raises(fw.FedweaveError, match=message):
        to_map_reduce_form(process(body))


def test_forms_with_no_argument(backend):
    @fw.federated_computation
    def count():
        one = fw.federated_broadcast(fw.federated_value(1, fw.SERVER))
        return fw.federated_sum(one), fw.federated_client_index()

    before, after = split_by_intrinsics(count, ["federated_broadcast"])
    assert str(before.type_signature) == "( -> <federated_broadcast_param=int32@SERVER>)"
    assert after.type_signature.parameter.names == ("intrinsic_results",)
    form = to_mergeable_form(count)
    start = fw.federated_computation(lambda: fw.federated_value(0, fw.SERVER))
    step = fw.federated_computation(lambda state: state + count()[0], "int32@SERVER")
    with fw.using(num_clients=3):
        assert join_split(before, after)() == (3, [0, 1, 2])
        assert form.as_computation()() == form.run(backends=[backend] * 2) == (3, [0, 1, 2])
        assert to_mergeable_form(fw.federated_computation(lambda: count()[0])).run() == 3
        assert to_map_reduce_form(fw.IterativeProcess(start, step)).as_process().next(4) == 7


def test_split_aligns_calls_and_inserts_missing_ones():
    names = ["federated_broadcast", "federated_secure_sum", "federated_aggregate"]
    before, after = split_by_intrinsics(process(nested_broadcasts).next, names)
    broadcast, secure, aggregate = before.type_signature.result
    assert [str(broadcast), str(secure)] == ["<int32,int32>@SERVER", "<<>@CLIENTS,<>>"]
    assert str(aggregate) == "<<>@CLIENTS,<>,(<<>,<>> -> <>),(<<>,<>> -> <>),(<> -> <>)>"
    assert after((7, DATA), ((8, 7), (), ())) == process(nested_broadcasts).next(7, DATA)
    with pytest.raises(ValueError, match=r"Cannot split by \['federated_mop'\]"):
        split_by_intrinsics(process(no_broadcast).next, ["federated_mop"])


def counting_form(**changes):
    local = fw.jax_computation
    parts = {
        "initialize": local(lambda: 10),
        "prepare": local(lambda state: state * 2, "int32"),
        "work": local(lambda x, limit: (x > limit, {"bitwidth": x}), "int32", "int32"),
        "zero": local(lambda: 0),
        "accumulate": local(lambda count, over: count + over, "int32", "bool"),
        "merge": local(jnp.add, "int32", "int32"),
        "report": local(lambda count: count / 2, "int32"),
        "update": local(lambda s, sums: (s + 1, sums), "int32", "<float32,<bitwidth=int32>>"),
        "secure_sum_bitwidth": local(lambda: 6),
    }
    return MapReduceForm(**parts | changes)


def test_a_map_reduce_form_built_by_hand_runs(backend):
    built = counting_form(client_data_label="readings").as_process()
    assert built.next.type_signature.parameter.names == ("server_state", "readings")
    assert jax.tree.leaves(built.next(built.initialize(), [30, 5, 21])) == [11, 1.0, 56]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prepare": fw.jax_computation(lambda s: s * 1.0, "int32")}, "work's argument.limit"),
        ({"initialize": fw.jax_computation(lambda: 1.0)}, "next's state"),
        ({"zero": fw.jax_computation(lambda: 0.0)}, "zero: expected int32"),
        ({"merge": fw.jax_computation(jnp.less, "int32", "int32")}, "merge's result"),
        ({"report": fw.jax_computation(lambda n: n, "int32")}, "update's argument"),
        ({"work": fw.jax_computation(jnp.add, "int32", "int32")}, "work must give a pair"),
        ({"zero": process(no_broadcast).initialize}, "zero must be unplaced"),
        ({"zero": fw.jax_computation(abs, "int32")}, "zero must take no argument"),
        ({"report": double}, "report must be a computation with declared types"),
    ],
)
def test_a_map_reduce_form_built_by_hand_is_checked(change, message):
    with pytest.raises(TypeError, match=message):
        counting_form(**change)


def test_a_mergeable_form_built_by_hand_is_checked_and_runs_on_backends_at_once():
    meeting = threading.Barrier(3, timeout=60)

    @fw.python_computation("int32", result="int32")
    def meet(total):
        meeting.wait()
        return total

    def up_to_merge(data):
        return fw.federated_map(meet, fw.federated_sum(data))

    def after_merge(data, total):
        return data + fw.federated_broadcast(total)

    form = MergeableForm(
        fw.federated_computation(up_to_merge, "{int32}@CLIENTS"),
        fw.jax_computation(jnp.add, "int32", "int32"),
        fw.federated_computation(after_merge, "{int32}@CLIENTS", "int32@SERVER"),
    )
    backends = [fw.backends.Reference(), fw.backends.Compiled(), fw.backends.Compiled(1)]
    assert form.run([1, 2], backends=backends) == [4, 5]
    with pytest.raises(TypeError, match="merge's result: expected int32, found bool"):
        dataclasses.replace(form, merge=fw.jax_computation(jnp.less, "int32", "int32"))
    with pytest.raises(TypeError, match="expected float32, found int32"):
        wrong = fw.federated_computation(
            lambda data, total: total, "{int32}@CLIENTS", "float32@SERVER"
        )
        dataclasses.replace(form, after_merge=wrong)
    for wrong in ([], backends[0]):
        with pytest.raises(ValueError, match="one or more"):
            form.run([1], backends=wrong)


def test_a_mergeable_form_refuses_parts_whose_results_depend_on_the_sharding():
    form = to_mergeable_form(fw.federated_computation(fw.federated_sum, "{int32}@CLIENTS"))
    again = fw.federated_computation(
        lambda both: fw.federated_max(both[0]), form.after_merge.type_signature.parameter
    )
    with pytest.raises(TypeError, match="after_merge cannot call federated_max"):
        dataclasses.replace(form, after_merge=again)
    numbered = fw.federated_computation(
        lambda _: form.up_to_merge(fw.federated_client_index()), "{int32}@CLIENTS"
    )
    with pytest.raises(TypeError, match="up_to_merge cannot call federated_client_index"):
        dataclasses.replace(form, up_to_merge=numbered)


def test_a_shard_names_a_client_by_its_place_in_the_whole_cohort(backend):
    invert = fw.python_computation(lambda x: 1 / int(x), "int32", result="float32")
    total = fw.federated_computation(
        lambda x: fw.federated_sum(fw.federated_map(invert, x)), "{int32}@CLIENTS"
    )
    with pytest.raises(ZeroDivisionError, match="at client 3"):
        to_mergeable_form(total).run([3, 2, 1, 0], backends=[backend] * 2)


def test_a_merged_secure_sum_still_refuses_overflow(backend):
    total = fw.federated_computation(lambda x: fw.federated_secure_sum(x, 127), "{int8}@CLIENTS")
    with pytest.raises(ValueError, match="does not fit in int8"):
        to_mergeable_form(total).run([100, 100], backends=[backend] * 2)


def test_a_mergeable_form_keeps_each_value_at_its_placement(backend):
    @fw.federated_computation(
        "int32", "int32@SERVER", "int32@CLIENTS", "{int32}@CLIENTS", "{int32}@SERVER"
    )
    def program(plain, state, shared, data, loose):
        add = fw.federated_computation(lambda a, x: a + x + plain, "int32", "int32")
        report = fw.federated_computation(lambda a: a + double(plain), "int32")
        total = fw.federated_aggregate(data + shared, 0, add, jnp.add, report)
        everywhere = shared + fw.federated_broadcast(total + state)
        return double(plain), total, everywhere, data + everywhere, fw.federated_map(double, loose)

    form, arguments = to_mergeable_form(program), (2, 30, 400, DATA, 6)
    assert form.as_computation().type_signature == program.type_signature
    assert form.run(*arguments, backends=[backend] * 3) == program(*arguments)
    assert program(*arguments)[:3] == (4, 2028, 2458)


def merge_with(limit, data):
    merge = fw.federated_computation(lambda a, b: a + b + limit, "int32", "int32")
    return fw.federated_aggregate(data, 0, jnp.add, merge, lambda total: total)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (merge_with, "merge of this federated_aggregate depends"),
        (lambda limit, data: fw.federated_secure_sum(data, limit), "federated_secure_sum depends"),
        (lambda limit, data: fw.federated_collect(data), "no partial result"),
    ],
)
def test_what_a_mergeable_form_refuses(body, message):
    with pytest.raises(TypeError, match=message):
        to_mergeable_form(fw.federated_computation(body, "int32", "{int32}@CLIENTS"))
