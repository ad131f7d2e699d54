import jax.numpy as jnp
from hypothesis import given, settings

import fedweave as fw
from fedweave.passes.fuse import MAX_FUSED, Fused
from fedweave.passes.pipeline import plan_of
from fedweave.passes.routines import Map, Reduce
from fedweave.passes.split import aggregation
from tests.programs import programs

halve = fw.jax_computation(lambda x: x / 2, "float32")


def plan(computation):
    return plan_of(computation._expression)


def operators(computation):
    phases = plan(computation).phases
    return [[aggregation(step).operator for step in phase.aggregations] for phase in phases]


def chain(x, length):
    for _ in range(length):
        x = halve(x)
    return x


def test_independent_aggregations_share_a_phase():
    @fw.federated_computation("{float32}@CLIENTS", "{int32}@CLIENTS")
    def statistics(xs, ns):
        mean = fw.federated_mean(xs)
        spread = fw.federated_max(xs + fw.federated_broadcast(mean))
        return spread, fw.federated_secure_sum(ns, 9), fw.federated_collect(ns)

    assert operators(statistics) == [
        ["federated_mean", "federated_secure_sum", "federated_collect"],
        ["federated_max"],
    ]


def test_a_broadcast_waits_only_for_the_fields_that_the_clients_use():
    @fw.federated_computation("{float32}@CLIENTS", "float32@SERVER")
    def lazy(xs, shift):
        both = fw.federated_broadcast((fw.federated_sum(xs), shift))
        return both[0], fw.federated_max(xs + both[1])

    assert operators(lazy) == [["federated_sum", "federated_max"]]


def test_work_at_the_server_needs_no_phase():
    alone = fw.federated_computation(lambda x: fw.federated_map(halve, x), "float32@SERVER")
    assert operators(alone) == []


def test_clients_keep_only_what_two_phases_need():
    @fw.federated_computation("{float32}@CLIENTS")
    def centred(xs):
        twice, late = fw.federated_map(halve, xs), fw.federated_map(jnp.sin, xs)
        return fw.federated_sum(late + twice + fw.federated_broadcast(fw.federated_mean(twice)))

    assert [len(phase.stored) for phase in plan(centred).phases] == [1, 0]


@settings(max_examples=30)
@given(programs(one_round=True))
def test_a_round_has_at_most_one_phase(program):
    assert len(plan(program.computation).phases) <= 1


@settings(max_examples=40)
@given(programs())
def test_each_phase_but_the_first_needs_the_one_before(program):
    whole = plan(program.computation)
    for earlier, later in zip(whole.phases, whole.phases[1:], strict=False):
        waiting = {var for step in earlier.aggregations for var in step.outputs}
        for step in whole.graph.steps:
            if not waiting.isdisjoint(step.inputs):
                waiting.update(step.outputs)
        ends = [*later.stored, *(var for step in later.aggregations for var in step.outputs)]
        assert ends
        assert all(step.outputs[0] in waiting for step in later.aggregations)
        assert not waiting.isdisjoint(ends)


def test_adjacent_kernels_fuse_up_to_the_cap_and_like_pieces_are_one_kernel():
    long = fw.federated_computation(lambda x: chain(x, 2 * MAX_FUSED + 3), "float32")
    first, second, last = (step.op for step in plan(long).finish.steps)
    assert first is second
    assert (len(first.body.steps), len(last.body.steps)) == (MAX_FUSED, 3)


def test_client_work_fuses_across_maps_and_work_at_the_server():
    @fw.federated_computation("{float32}@CLIENTS", "float32@SERVER")
    def mixed(xs, shift):
        xs = fw.federated_map(halve, xs)
        xs = xs + fw.federated_broadcast(fw.federated_map(halve, shift))
        return fw.federated_map(halve, xs)

    [phase] = plan(mixed).phases
    [step] = phase.client.steps
    assert len(step.op.body.steps) == 3


def test_maps_and_a_reduction_are_one_loop():
    @fw.federated_computation("float32*")
    def total(xs):
        return fw.sequence_sum(fw.sequence_map(halve, fw.sequence_map(halve, xs)))

    [loop] = [s.op for s in plan(total).finish.steps if isinstance(s.op, Reduce | Map)]
    assert isinstance(loop, Reduce)
    assert [type(step.op) for step in loop.body.steps] == [Fused]
