"""A user's own backend, written with public names only."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fedweave as fw

DATA = fw.data.ClientData.from_arrays({"x": np.linspace(0, 1, 12, dtype="f4")}, [*"aabbbcccdddd"])


class BySize(fw.backends.Backend):
    """Interprets the calls of small cohorts, which are not worth compiling."""

    def __init__(self):
        self.small, self.large = fw.backends.Reference(), fw.backends.Compiled(1)
        self.calls, self.closed = [], False

    def run(self, program, arguments, invocation):
        ids = invocation.client_ids
        chosen = self.large if ids is not None and invocation.num_clients > 2 else self.small
        self.calls.append((program, None if ids is None else [*ids], chosen))
        return chosen.run(program, arguments, invocation)

    def close(self):
        self.closed = True


def test_it_trains_as_the_default_backend_does():
    model = fw.learning.Model(jnp.zeros(()), lambda w, rows: (w - rows["x"]) ** 2, DATA.batch_type)
    process = fw.learning.fed_avg(model, optax.sgd(0.1))

    def trained():
        state = process.initialize()
        for ids in ["a", "c"], ["b", "c", "d"]:
            state, _ = process.next(state, DATA.select(ids).batches(2))
        return process.get_params(state)

    with BySize() as own, fw.using(own):
        found = trained()
    assert found == pytest.approx(trained()) and found > 0
    programs, ids, chosen = zip(*(call for call in own.calls if call[1]), strict=True)
    assert ids == (["a", "c"], ["b", "c", "d"]) and chosen == (own.small, own.large)
    assert programs[0] is programs[1] and programs[0].type == process.next.type_signature


def test_it_can_explain_and_save_the_program_that_it_is_given(tmp_path):
    total = fw.federated_computation(lambda x: fw.federated_sum(x), "{int32}@CLIENTS")
    with fw.using(own := BySize()):
        assert total([1, 2]) == 3
        given = fw.Computation(own.calls[0][0])
        assert fw.explain(given).phases[0].strategy == "one compiled loop"
        own.strategy = "vmap"
        assert fw.explain(given).phases[0].strategy == "blocks of clients under vmap"
    fw.save(given, tmp_path / "total.fw")
    assert fw.load(tmp_path / "total.fw")([4, 5]) == 9


def test_its_own_block_closes_it_and_using_does_not():
    with pytest.raises(KeyError), BySize() as own:
        with fw.using(own):
            pass
        assert not own.closed
        raise KeyError
    assert own.closed


def test_it_must_define_run():
    with pytest.raises(TypeError, match="abstract method"):
        type("Idle", (fw.backends.Backend,), {})()
