"""Each form that admits a random program, and a save and load, gives the reference's result."""

import functools
import random

from hypothesis import assume, given, settings
from hypothesis import strategies as st

import fedweave as fw
from fedweave.ir.checker import check
from tests.programs import assert_same, programs

REFERENCE, COMPILED = fw.backends.Reference(), fw.backends.Compiled(2)
SPLITS = [
    "federated_broadcast",
    "federated_aggregate",
    "federated_sum",
    "federated_mean",
    "federated_min",
    "federated_max",
    "federated_collect",
    "federated_secure_sum",
    "federated_secure_sum_bitwidth",
    "federated_secure_modular_sum",
]


def admitted(make, *args, reasons):
    try:
        return make(*args)
    except fw.FedweaveError as error:
        assume(not any(reason in error.message for reason in reasons))
        raise


def process_of(program):
    state_type = program.computation.type_signature.parameter[0]
    state = program.arguments[0]
    start = fw.federated_computation(
        lambda: fw.federated_value(fw.to_value(state, state_type.member), fw.SERVER)
    )
    return fw.IterativeProcess(start, program.computation)


@settings(max_examples=12)
@given(programs())
def test_call_dominant_form(program):
    flat = fw.compiler.to_call_dominant(program.computation)
    assert flat.type_signature == program.computation.type_signature
    assert_same(program.outcome(flat, REFERENCE), program.expected())


@settings(max_examples=12)
@given(programs())
def test_save_and_load(tmp_path_factory, program):
    path = tmp_path_factory.mktemp("programs") / "program.fw"
    stored = fw.save(program.computation, path)
    loaded, expected = fw.load(path), program.expected()
    assert loaded.type_signature.is_equivalent_to(program.computation.type_signature)
    assert_same(program.outcome(loaded, COMPILED), expected, same_containers=False)
    assert fw.compiler.content_hash(loaded) == stored


@settings(max_examples=25)
@given(programs(), st.lists(st.sampled_from(SPLITS), min_size=1, max_size=4, unique=True))
def test_split_and_join(program, names):
    split = fw.compiler.split_by_intrinsics
    before, after = admitted(split, program.computation, names, reasons=["depends on", "weights"])
    for half in (before, after):
        check(half._expression)
        assert fw.compiler.called_intrinsics(half).isdisjoint([*names, "federated_entropy"])
    joined = fw.compiler.join_split(before, after)
    assert joined.type_signature == program.computation.type_signature
    # A minimum over no clients raises, even that of the empty tuple, if it runs at all.
    assume(
        program.num_clients
        or {"federated_min", "federated_max", "federated_mean"}.isdisjoint(names)
    )
    assert_same(program.outcome(joined, REFERENCE), program.expected())


@settings(max_examples=12)
@given(programs(one_round=True, without=["collect"]))
def test_map_reduce_form(program):
    process = fw.compiler.to_map_reduce_form(process_of(program)).as_process()
    assert process.next.type_signature.is_equivalent_to(program.computation.type_signature)
    check(process.next._expression)
    assert_same(program.outcome(process.next, COMPILED), program.expected())


@settings(max_examples=15)
@given(programs(without=["collect"]), st.integers(1, 6))
def test_mergeable_form(program, shards):
    form = admitted(fw.compiler.to_mergeable_form, program.computation, reasons=["depends on"])
    expected = program.expected()
    assert_same(program.outcome(form.as_computation(), REFERENCE), expected)
    backends = ([REFERENCE, COMPILED] * 3)[:shards]
    assert_same(program.outcome(functools.partial(form.run, backends=backends)), expected)


@settings(max_examples=7)
@given(programs(one_round=True, without=["collect", "entropy", "client_index"]), st.randoms())
def test_any_sharding_gives_the_same_result(program, rng: random.Random):
    form = admitted(fw.compiler.to_mergeable_form, program.computation, reasons=["depends on"])

    def by_hand(state, data):
        clients = list(data)
        cuts = sorted(rng.randint(0, len(clients)) for _ in range(rng.randint(0, 4)))
        shards = [clients[a:b] for a, b in zip([0, *cuts], [*cuts, len(clients)], strict=True)]
        partials = [form.up_to_merge(state, shard) for shard in shards]
        while len(partials) > 1:
            at = rng.randrange(len(partials) - 1)
            partials[at : at + 2] = [form.merge(*partials[at : at + 2])]
        return form.after_merge((state, []), partials[0])

    assert_same(program.outcome(by_hand, REFERENCE), program.expected())
