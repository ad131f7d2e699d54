import tracemalloc

import numpy as np
import pytest

import fedweave as fw
from fedweave.learning import ClientStates, LearningProcess

OWN = {"rounds": np.int32(0), "v": np.ones(1000, np.float32)}
PROCESS = LearningProcess(
    fw.federated_computation(lambda: fw.federated_value(0.0, fw.SERVER)),
    fw.federated_computation(
        lambda state, cohort, own: (
            state,
            (),
            fw.federated_map(
                lambda own, x: {"rounds": own["rounds"] + 1, "v": own["v"] * x}, (own, cohort)
            ),
        ),
        "float32@SERVER",
        "{float32}@CLIENTS",
        fw.at_clients(fw.infer_type(OWN)),
    ),
    fw.jax_computation(lambda state: state, "float32"),
    fw.jax_computation(lambda state, params: params, "float32", "float32"),
    fw.jax_computation(lambda: OWN),
)


def having(rounds):
    return OWN | {"rounds": rounds}


def rounds_in(store, ids):
    return [own["rounds"] for own in store.get(ids)]


def test_counts_match_the_sampling_log(backend):
    store, rng, counts = ClientStates(PROCESS), np.random.default_rng(0), np.zeros(12, int)
    for _ in range(5):
        ids = rng.choice(12, 4, replace=False)
        store.put(ids, PROCESS.next(0.0, [2.0] * 4, store.get(ids))[2])
        counts[ids] += 1
        store = ClientStates.from_arrays(PROCESS, store.to_arrays())
    assert rounds_in(store, range(12)) == counts.tolist()
    assert [own["v"][-1] for own in store.get(range(12))] == (2.0**counts).tolist()
    assert len(store) == np.count_nonzero(counts) < 12


def test_ids_stay_text_through_arrays():
    store, ids = ClientStates(PROCESS), ["007", "7", "", "o'neil\"\0", "café\ud800"]
    assert len(ClientStates.from_arrays(PROCESS, store.to_arrays())) == 0
    store.put(ids, [*map(having, range(5))])
    again = ClientStates.from_arrays(PROCESS, store.to_arrays())
    assert (again.client_ids, rounds_in(again, ids)) == (ids, [0, 1, 2, 3, 4])
    assert 7 in again and "07" not in again


def test_nothing_is_aliased():
    store, given = ClientStates(PROCESS), {"rounds": 1, "v": np.ones(1000, np.float32)}
    store.put(["a"], [given])
    earlier, arrays = store.get(["a", "new"]), store.to_arrays()
    restored = ClientStates.from_arrays(PROCESS, arrays)
    for array in given["v"], earlier[0]["v"], earlier[1]["v"], arrays["state.v"]:
        array[...] = -1
    assert {own["v"][0] for each in (store, restored) for own in each.get(["a", "new"])} == {1}
    store.put(["a"], [having(2)])
    assert earlier[0]["rounds"] == 1


def test_memory_goes_only_to_clients_that_were_put():
    store = ClientStates(PROCESS)
    tracemalloc.start()
    for start in range(0, 20_000, 100):
        states = store.get(range(start, start + 100))
        if start < 1000:
            store.put(range(start, start + 100), states)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(store) == 1000
    assert held < 2.5 * 1000 * 4004


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda store: store.get(["a", 1, "1"]), "'1' is in this cohort 2 times"),
        (lambda store: store.get("ab"), "a list of client ids"),
        (lambda store: store.put(["b", "b"], [OWN, OWN]), "'b' is in this cohort 2 times"),
        (lambda store: store.put(["a", "b"], [OWN]), "2 ids and 1 states"),
        (lambda store: store.put(["a", "b"], [OWN, having(0.5)]), r"states\[1\].rounds"),
        (lambda store: ClientStates(None), "needs a process with initialize_client"),
    ],
)
def test_a_refused_call_changes_nothing(act, message):
    store = ClientStates(PROCESS)
    store.put(["a"], [having(3)])
    with pytest.raises(fw.FedweaveError, match=message):
        act(store)
    assert (store.client_ids, rounds_in(store, ["a"])) == (["a"], [3])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"state.w": np.zeros(2)}, r"\['state.w'\] is in one"),
        ({"state.rounds": np.zeros(3, np.int32)}, r"state.rounds: expected int32\[2\]"),
        ({"client_ids": np.frombuffer(b'["a", ', np.uint8)}, "damaged"),
        ({"client_ids": np.frombuffer(b'["a", "a"]', np.uint8)}, "2 times"),
    ],
)
def test_arrays_that_do_not_fit_are_refused(change, message):
    store = ClientStates(PROCESS)
    store.put(["a", "b"], [OWN, OWN])
    with pytest.raises(fw.FedweaveError, match=message):
        ClientStates.from_arrays(PROCESS, store.to_arrays() | change)
