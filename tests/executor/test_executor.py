import asyncio
import gc
import sys
import threading
import weakref

import numpy as np
import pytest
from hypothesis import given, settings

import fedweave as fw
from tests.backends.workloads import START, client_data, training
from tests.programs import Pair, assert_same, programs

PATIENCE = 60  # seconds, after which a wait that should end at once fails the test

increment = fw.jax_computation(lambda x: x + 1, "int32")
subtract = fw.jax_computation(lambda a, b: a - b, "int32", "int32")
total = fw.federated_computation(lambda xs: fw.federated_sum(xs), "{int32}@CLIENTS")
doubled = fw.federated_computation(lambda xs: xs + xs, "{int32}@CLIENTS")


@fw.python_computation("int32", result="int32")
def fail(x):
    raise ZeroDivisionError("no luck")


class Gate:
    """A computation that returns its argument once the gate is open."""

    def __init__(self):
        self.entered, self.opened = threading.Event(), threading.Event()
        self.computation = fw.python_computation(self.wait, "int32", result="int32")

    def wait(self, x):
        self.entered.set()
        assert self.opened.wait(PATIENCE)
        return x


@pytest.fixture
def executor():
    with fw.Executor() as executor:
        yield executor


@pytest.fixture
def gate(executor):
    gate = Gate()
    yield gate
    gate.opened.set()


def test_values_structs_calls_and_selections(backend, executor):
    a, b, function = (executor.create_value(value) for value in (7, 2, subtract))
    both = executor.create_struct({"b": b, "a": a})
    result = executor.create_call(function, both)
    assert [handle.id for handle in (a, b, function, both, result)] == [0, 1, 2, 3, 4]
    assert repr(both) == "<handle 3: <a=int32,b=int32>>"
    assert executor.materialize([result, both]) == [5, {"a": 7, "b": 2}]
    assert executor.materialize([executor.create_selection(both, k) for k in ("a", -1)]) == [7, 2]


@settings(max_examples=8)
@given(programs(max_steps=4))
def test_random_programs_give_what_a_plain_call_does(program):
    with fw.Executor(fw.backends.Reference()) as executor:

        def call(*arguments):
            return executor.materialize(executor.invoke(program.computation, *arguments))

        assert_same(program.outcome(call), program.expected())


def test_invoke_gives_the_container_and_takes_handles_at_any_depth(executor):
    swap = fw.jax_computation(lambda p: {"pair": Pair(p.right, p.left)}, Pair("int32", "int32"))
    once = executor.invoke(swap, Pair(1, 2))
    twice = executor.invoke(swap, right=once["pair"].right, left=9)
    assert executor.materialize(twice) == {"pair": Pair(1, 9)}
    polymorphic = fw.jax_computation(lambda a, b: a * b)
    assert executor.materialize(executor.invoke(polymorphic, once["pair"].left, 4)) == 8


def test_rounds_chain_on_cohorts(executor):
    one_round, cohort = training(), client_data([3, 5, 2]).batches(4)
    handle, expected = START, START
    for _ in range(3):
        handle, expected = executor.invoke(one_round, handle, cohort), one_round(expected, cohort)
    assert_same(executor.materialize(handle), expected)


def test_functions_are_values(executor):
    @fw.federated_computation("(int32 -> int32)")
    def twice(f):
        return fw.federated_computation(lambda x: f(f(x)), "int32")

    plain = executor.create_value(lambda x: 3 * x, "(int32 -> int32)")
    ninefold = executor.create_call(executor.create_value(twice), plain)
    assert executor.materialize(executor.create_call(ninefold, executor.create_value(2))) == 18
    assert executor.materialize(ninefold)(1) == 9


def test_arguments_convert_as_in_a_traced_call(executor):
    same = executor.create_value(5, "int32@CLIENTS")
    with fw.using(num_clients=3):
        assert executor.materialize(executor.invoke(total, same)) == 15
        spread = fw.federated_computation(lambda: fw.federated_value(2, fw.CLIENTS))
        each = executor.create_call(executor.create_value(spread, "( -> {int32}@CLIENTS)"))
    assert executor.materialize(executor.invoke(total, each)) == 6


def test_a_field_of_a_placed_struct(executor):
    pairs = executor.create_value([(1, 2), (3, 4)], "{<a=int32,b=int32>}@CLIENTS")
    assert executor.materialize(executor.create_selection(pairs, "b")) == [2, 4]


def test_a_value_is_safe_from_later_changes(executor):
    array = np.zeros(2, np.float32)
    handle = executor.create_value({"w": array})
    array += 1
    assert executor.materialize(handle)["w"].tolist() == [0, 0]


def test_results_at_the_clients_pass_on_without_conversion(executor):
    same = fw.federated_computation(lambda xs: xs, "{int32}@CLIENTS")
    first = executor.invoke(doubled, [1, 2, 3])
    before, after = executor.materialize([first, executor.invoke(same, first)])
    assert after == [2, 4, 6]
    assert after._columns[0] is before._columns[0]


@pytest.mark.parametrize(
    "mistake",
    [
        lambda e, pending: e.create_value("three", "int32"),
        lambda e, pending: e.create_value(3, "(int32 -> int32)"),
        lambda e, pending: e.create_value([pending]),
        lambda e, pending: e.create_call(pending, pending),
        lambda e, pending: e.create_call(increment, pending),
        lambda e, pending: e.create_call(e.create_value(increment)),
        lambda e, pending: e.create_call(e.create_value(total), pending),
        lambda e, pending: e.create_struct(pending),
        lambda e, pending: e.create_selection(pending, 0),
        lambda e, pending: e.create_selection(e.create_struct([pending]), 1),
        lambda e, pending: e.create_selection(e.create_struct([pending]), "x"),
        lambda e, pending: e.invoke(subtract, pending),
        lambda e, pending: e.invoke(subtract, pending, 0.5),
        lambda e, pending: e.invoke(print, pending),
        lambda e, pending: e.materialize(3),
    ],
)
def test_type_errors_are_raised_before_anything_has_run(executor, gate, mistake):
    with pytest.raises(TypeError) as caught:
        mistake(executor, executor.invoke(gate.computation, 1))
    assert caught.value.location.file == __file__


def test_a_handle_belongs_to_its_executor(executor):
    with fw.Executor() as other, pytest.raises(ValueError, match="another executor"):
        other.invoke(increment, executor.create_value(1))


def test_server_only():
    shared = fw.federated_computation(lambda x: [x, fw.federated_broadcast(x)], "int32@SERVER")
    with fw.Executor(server_only=True) as executor:
        assert executor.materialize(executor.invoke(total, [1, 2])) == 3
        for computation, argument in [(doubled, [1, 2]), (shared, 1)]:
            with pytest.raises(TypeError, match="server_only"):
                executor.invoke(computation, argument)


def test_independent_calls_overlap(backend, executor):
    barrier = threading.Barrier(3, timeout=PATIENCE)
    meet = fw.python_computation(lambda: barrier.wait(), result="int32")
    assert sorted(executor.materialize([executor.invoke(meet) for _ in range(3)])) == [0, 1, 2]


def test_a_failure_reaches_only_what_depends_on_it(executor, gate):
    good = executor.invoke(gate.computation, 1)
    bad = executor.invoke(fail, good)
    dependents = [bad, executor.invoke(subtract, good, bad), executor.create_struct([bad])]
    gate.opened.set()
    for handle in dependents:
        with pytest.raises(ZeroDivisionError, match="no luck"):
            executor.materialize(handle)
    with pytest.raises(ZeroDivisionError):
        executor.materialize(executor.invoke(increment, bad))
    assert executor.materialize(executor.invoke(increment, good)) == 2


def test_a_late_error_names_the_line_that_made_the_call(executor):
    index = fw.federated_computation(lambda: fw.federated_client_index())
    handle = executor.invoke(index)
    with pytest.raises(ValueError, match=r"(?s)num_clients.*executor.invoke\(index\)"):
        executor.materialize(handle)


def test_a_call_takes_its_step_when_it_is_made(executor, gate):
    draw = fw.federated_computation(lambda x: fw.federated_entropy(fw.SERVER), "int32")
    held = executor.invoke(gate.computation, 1)
    with fw.using(seed=3):
        slow, quick = executor.invoke(draw, held), executor.invoke(draw, 1)
    executor.materialize(quick)
    gate.opened.set()
    with fw.using(seed=3):
        assert_same(executor.materialize([slow, quick]), [draw(1), draw(1)])


def test_await_leaves_the_loop_running_and_survives_cancellation(executor, gate):
    async def main():
        handle = executor.invoke(increment, executor.invoke(gate.computation, 1))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(handle, 0.01)
        asyncio.get_running_loop().call_soon(gate.opened.set)
        with pytest.raises(ZeroDivisionError):
            await executor.invoke(fail, handle)
        return await asyncio.gather(handle, executor.invoke(increment, handle))

    assert asyncio.run(main()) == [2, 3]


@pytest.mark.parametrize("ending", ["runs", "fails", "is dropped"])
def test_a_long_pending_chain(executor, gate, ending):
    handle, step = executor.invoke(gate.computation, 0), executor.create_value(increment)
    if ending == "fails":
        handle = executor.invoke(fail, handle)
    first = weakref.ref(handle := executor.create_call(step, handle))
    for _ in range(4999):
        handle = executor.create_call(step, handle)
    if ending == "is dropped":
        del handle
    elif ending == "runs":
        gate.opened.set()
        assert executor.materialize(handle) == 5000
    else:
        gate.opened.set()
        with pytest.raises(ZeroDivisionError):
            executor.materialize(handle)
    assert first() is None


def test_dropping_a_handle_frees_its_value_once_no_call_needs_it(executor, gate):
    big = executor.create_value(np.ones(1000, np.int32))
    value = weakref.ref(executor.materialize(big))
    add = fw.python_computation(lambda a, b: a.sum() + b, "int32[?]", "int32", result="int32")
    result = executor.invoke(add, big, executor.invoke(gate.computation, 1))
    del big
    assert value() is not None
    gate.opened.set()
    executor.close()
    assert executor.materialize(result) == 1001
    assert value() is None


def test_100_000_dropped_handles_leave_memory_flat(executor, gate):
    pending, step = executor.invoke(gate.computation, 0), executor.create_value(increment)

    def blocks_after(count):
        for _ in range(count // 4):
            executor.create_call(step, pending)
            executor.create_selection(executor.create_struct([executor.create_value(1)]), 0)
        executor.materialize(executor.invoke(increment, 1))
        gc.collect()
        return sys.getallocatedblocks()

    assert blocks_after(1000) + 1000 > blocks_after(100_000)


def test_closing_finishes_what_is_held_and_ends_the_threads():
    before = set(threading.enumerate())
    with fw.Executor(fw.backends.Reference()) as executor:
        handle = 0
        for _ in range(20):
            handle = executor.invoke(increment, handle)
    assert set(threading.enumerate()) <= before
    assert executor.materialize(handle) == 20
    with pytest.raises(RuntimeError, match="closed"):
        executor.invoke(increment, handle)


def test_an_error_in_the_block_abandons_what_has_not_begun():
    gate = Gate()

    def open_once_closed():
        with pytest.raises(RuntimeError):
            while True:
                executor.create_value(0)
        gate.opened.set()

    with pytest.raises(KeyError), fw.Executor() as executor:
        running = executor.invoke(gate.computation, 1)
        waiting = executor.invoke(increment, running)
        assert gate.entered.wait(PATIENCE)
        threading.Thread(target=open_once_closed).start()
        raise KeyError
    assert executor.materialize(running) == 1
    with pytest.raises(RuntimeError, match="before this could run"):
        executor.materialize(waiting)


def test_a_polymorphic_computation_takes_keywords(executor):
    difference = fw.jax_computation(lambda a, b=1, *, c=0: a - b - c)
    handle = executor.invoke(difference, executor.create_value(10), c=executor.create_value(3), b=2)
    assert executor.materialize(handle) == 5
