"""Random private programs verify with the right epsilon, and with any one leak they are refused."""

import inspect
import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from dp_accounting.pld import privacy_loss_distribution as pld

import fedweave as fw
from fedweave.privacy import reduce_over_units, sum_over_clients, sum_over_units, verify

BATCH = fw.to_type({"x": "float32[?]", "patient": "int32[?]"})
COHORT, DELTA, ROUNDS = fw.at_clients(fw.SequenceType(BATCH)), 1e-5, 3
UNITS = {"client": "one whole client", "row": "one row", "patient": "one patient"}
MODEL = fw.learning.Model(0.0, lambda w, batch: (w - batch["x"]) ** 2, BATCH)

add = fw.jax_computation(lambda a, b: a + b)
positive = fw.jax_computation(lambda x: 1 + jnp.abs(x))
rounded = fw.jax_computation(lambda x: (x > 0).astype(jnp.int32))
on_host = fw.python_computation(lambda x: x, "float32", result="float32", name="on_host")


@fw.federated_computation(fw.SequenceType(BATCH))
def total_of(batches):
    return fw.sequence_reduce(batches, 0.0, lambda total, batch: total + batch["x"].sum())


def gathered(value):
    """Any tensors at the server, as one float."""

    def total(value):
        return sum(x.sum().astype(jnp.float32) for x in jax.tree.leaves(value))

    return fw.federated_map(total, value)


class Draft:
    """A random private round. With `leak`, it is the same round with that method's fault added.

    A round has `public`, a float at the server, and `secret`, a float of each client's rows.
    """

    def __init__(self, seed, unit, leak=None):
        self.rng, self.unit, self.leak = random.Random(f"{seed} {unit} {leak}"), unit, leak
        self.column = "patient" if unit == "patient" else None
        self.charges, self.line = [], None  # each charge is a multiplier, a rate and some steps
        self.stateful = leak in KEEPING or self.rng.random() < 0.5
        self.kept_is_public = unit != "client" and not leak and self.rng.random() < 0.5

    def build(self):
        types = ["float32@SERVER", COHORT, "{float32}@CLIENTS"][: 2 + self.stateful]
        body = self.round if self.stateful else lambda state, cohort: self.round(state, cohort)
        one_round = fw.federated_computation(body, *types)
        if not self.stateful and self.rng.random() < 0.5:
            return one_round
        return fw.learning.LearningProcess(
            fw.federated_computation(lambda: fw.federated_value(0.0, fw.SERVER)),
            one_round,
            fw.jax_computation(lambda state: state, "float32"),
            fw.jax_computation(lambda state, params: params, "float32", "float32"),
            fw.jax_computation(lambda: jnp.float32(0)) if self.stateful else None,
        )

    def round(self, state, cohort, kept=None):
        self.public, self.cohort, self.kept, self.metrics = state, cohort, kept, {}
        self.secret = fw.federated_map(total_of, cohort)
        self.to_keep = self.everywhere() if self.kept_is_public else self.secret
        moves = [self.over_clients] if self.unit == "client" else [self.over_units]
        moves *= self.rng.randint(1, 2 if self.leak else 3)
        if self.leak:
            moves.insert(self.rng.randint(0, len(moves)), getattr(self, self.leak))
        for move in moves:
            if (value := move()) is not None:
                self.use(gathered(value))
        if self.kept_is_public and kept is not None:
            self.use(fw.federated_sum(kept))
        results = (
            self.public,
            fw.federated_zip({"state": state}) if not self.metrics else self.metrics,
        )
        return results if kept is None else (*results, fw.federated_map(add, (kept, self.to_keep)))

    def use(self, value):
        """It becomes a metric, or a part of the state, which later operators read."""
        if self.rng.random() < 0.4:
            self.metrics[f"metric{len(self.metrics)}"] = value
        else:
            self.public = fw.federated_map(add, (self.public, value))

    def charged(self, rate=1.0, steps=1):
        self.charges.append((noise := self.rng.choice([2.0, 3.0, 5.0]), rate, steps))
        return noise

    def blamed(self, value):
        """Notes that the caller's line is the one at fault."""
        self.line = inspect.stack(0)[1].lineno
        return value

    # What is private.

    def over_clients(self):
        secure, shift = self.rng.random() < 0.5, fw.federated_broadcast(self.public)
        value = fw.federated_map(add, (self.secret, shift if self.kept is None else self.kept))
        if self.rng.random() < 0.3:
            inner = fw.aggregators.secure(1.0) if secure else None
            dp = fw.aggregators.dp(1.0, self.charged(), 10, inner)
            return dp.aggregate(dp.initialize(fw.to_type("float32")), value, self.secret)[1]
        clip = self.rng.choice([0.5, fw.federated_map(positive, self.public)])
        return sum_over_clients(value, clip=clip, noise_multiplier=self.charged(), secure=secure)

    def over_units(self):
        rate, steps = self.rng.choice([1.0, 0.25]), self.rng.choice([1, 4])
        given = fw.federated_broadcast(self.public)
        options = {"unit": self.column, "sampling_rate": rate, "clip": 1.0}
        match self.rng.choice(["sum", "reduce", "dp_sgd"]):
            case "sum":
                options |= {"clip": fw.federated_map(positive, given), "given": given}
                noise = self.charged(rate)
                own = sum_over_units(self.cohort, distance, noise_multiplier=noise, **options)
            case "reduce":
                options |= {"noise_multiplier": self.charged(rate, steps), "steps": steps}
                own = reduce_over_units(self.cohort, given, gradient, add, **options)
            case _:
                options |= {"noise_multiplier": self.charged(rate, steps), "steps": steps}
                local = fw.learning.dp_sgd(optax.sgd(0.1), expected_batch_size=4, **options)
                process = fw.learning.fed_avg(MODEL, local)
                return process.next(process.initialize(), self.cohort)[0].params
        if self.kept_is_public:
            self.to_keep = own
        # With its noise, it may leave the client in any way.
        if self.rng.random() < 0.3:
            return fw.federated_secure_sum(fw.federated_map(rounded, own), 1)
        return self.rng.choice([fw.federated_sum, fw.federated_mean, fw.federated_max])(own)

    # The leaks.

    def plain_sum(self):
        return self.blamed(self.rng.choice([fw.federated_sum, fw.federated_mean])(self.secret))

    def secure_sum(self):
        return self.blamed(fw.federated_secure_sum(fw.federated_map(rounded, self.secret), 1))

    def extreme(self):
        return self.blamed(self.rng.choice([fw.federated_min, fw.federated_max])(self.secret))

    def collection(self):
        collected = self.blamed(fw.federated_collect(self.secret))
        return fw.federated_map(fw.federated_computation(fw.sequence_sum), collected)

    def metric(self):
        self.metrics["loss"] = self.blamed(fw.federated_mean(self.secret + self.everywhere()))

    def count_of_clients(self):
        return self.blamed(fw.federated_sum(fw.federated_value(1, fw.CLIENTS)))

    def result_at_clients(self):
        self.metrics["own"] = self.blamed(fw.federated_map(positive, self.secret))

    def kept_state(self):
        """It is zero in the first round, and made of rows from then on."""
        return self.blamed(fw.federated_sum(self.kept))

    def secret_clip(self):
        clip, noise = fw.federated_map(positive, self.secret), {"noise_multiplier": 1.0}
        if self.unit == "client":
            clip = self.blamed(fw.federated_max(clip))
            return sum_over_clients(self.secret, clip=clip, **noise)
        return self.summed(self.cohort, self.everywhere(), clip)

    def secret_carry(self):
        return self.summed(self.cohort, self.secret if self.kept is None else self.kept)

    def mixed_rows(self):
        def centred(batch):
            return {"x": batch["x"] - batch["x"].mean(), "patient": batch["patient"]}

        return self.summed(fw.sequence_map(centred, self.cohort), self.everywhere())

    def other_unit(self):
        """Whichever unit comes first is the program's, so either operator may be blamed."""
        column = None if self.column else "patient"
        own = sum_over_units(self.cohort, size, clip=1, noise_multiplier=1, unit=column)
        return fw.federated_sum(own)

    def check(self):
        """A sum of integers raises if it overflows."""
        ids = fw.sequence_map(lambda batch: batch["patient"].sum(), self.cohort)
        total = self.blamed(fw.sequence_sum(ids))
        self.keep(fw.federated_map(lambda n: n.astype(jnp.float32), total))

    def host_kernel(self):
        self.keep(self.blamed(fw.federated_map(on_host, self.secret)))

    def host_contribution(self):
        each = fw.federated_computation(lambda carry, rows, entropy: on_host(size(rows)))
        return self.summed(self.cohort, self.everywhere(), each=each)

    def everywhere(self):
        return fw.federated_broadcast(self.public)

    def keep(self, value):
        self.to_keep = fw.federated_map(add, (self.to_keep, value))

    def summed(self, rows, carry, clip=1.0, each=None):
        options = {"noise_multiplier": 1.0, "sampling_rate": 1.0, "steps": 1, "unit": self.column}
        each = each or gradient
        own = self.blamed(reduce_over_units(rows, carry, each, add, clip=clip, **options))
        return fw.federated_sum(own)


def distance(rows, centre):
    return jnp.abs(rows["x"] - centre).sum()


def gradient(carry, rows, entropy):
    return (rows["x"] - carry).mean()


size = fw.jax_computation(lambda rows: jnp.ones_like(rows["x"]).sum())

ANYWHERE = {
    "plain_sum": "federated_(sum|mean)",
    "secure_sum": "federated_secure_sum",
    "extreme": "federated_(min|max)",
    "collection": "federated_collect",
    "metric": "federated_mean",
    "result_at_clients": "a result at the clients",
    "kept_state": "federated_sum",
}
FOR_CLIENTS = {"count_of_clients": "federated_sum", "secret_clip": "the clip"}
FOR_UNITS = {
    "secret_clip": "the clip of a private sum",
    "secret_carry": "reads a value computed from the client's data",
    "mixed_rows": "own rows",
    "other_unit": "this private sum protects",
    "check": "could raise",
    "host_kernel": "'on_host' reads a client's data and could raise",
    "host_contribution": "has a host kernel",
}
KEEPING = {"kept_state", "check", "host_kernel"}
LEAKS = [
    *(("client", *pair) for pair in (ANYWHERE | FOR_CLIENTS).items()),
    *((["row", "patient"][k % 2], *pair) for k, pair in enumerate((ANYWHERE | FOR_UNITS).items())),
]


def loaded(program, folder):
    fw.save(program, folder / "program.fw")
    return fw.load(folder / "program.fw", host={"on_host": lambda x: x})


def epsilon_of(charges):
    """Of all the rounds, by composing each step's privacy loss with no shortcut."""
    whole = pld.identity(1e-3)
    for noise, rate, steps in charges:
        one = pld.from_gaussian_mechanism(
            noise, sampling_prob=rate, value_discretization_interval=1e-3
        )
        whole = whole.compose(one.self_compose(steps * ROUNDS))
    return whole.get_epsilon_for_delta(DELTA)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("unit", UNITS)
def test_a_private_program_has_the_epsilon_of_its_operators(unit, seed, tmp_path):
    program = (draft := Draft(seed, unit)).build()
    for each in program, loaded(program, tmp_path):
        spend = verify(each, delta=DELTA, rounds=ROUNDS)
        assert (spend.unit, spend.verified) == (UNITS[unit], True)
        assert spend.epsilon == pytest.approx(epsilon_of(draft.charges), rel=0.002)


@pytest.mark.parametrize(("unit", "leak", "message"), LEAKS)
def test_any_leak_is_refused_at_its_line_and_after_saving(unit, leak, message, tmp_path):
    program = (draft := Draft(0, unit, leak)).build()
    with pytest.raises(fw.FedweaveError, match=f"no guarantee would hold: .*({message})") as caught:
        verify(program, delta=DELTA)
    assert caught.value.location.file == __file__
    assert caught.value.location.line == draft.line or leak == "other_unit"
    with pytest.raises(fw.FedweaveError, match=f"no guarantee would hold: .*({message})"):
        verify(loaded(program, tmp_path), delta=DELTA)


# Ordinary mistakes around a DP aggregator.

DATA = fw.data.ClientData.from_arrays(
    {"x": np.arange(6.0), "patient": np.arange(6)}, clients=[0, 0, 1, 1, 2, 2]
)


def dp(noise=1.0, **options):
    return fw.aggregators.dp(1.0, noise, 100, **options)


def fed_avg(aggregator):
    return fw.learning.fed_avg(MODEL, optax.sgd(0.1), aggregator=aggregator)


def assert_refused_at(call, source):
    with pytest.raises(fw.FedweaveError, match="no guarantee would hold") as caught:
        call()
    file, line = caught.value.location.file, caught.value.location.line
    assert file == __file__
    assert source in inspect.getsourcelines(inspect.getmodule(dp))[0][line - 1]


class Forwarding:
    """It shows every attribute of the DP aggregator, and has no `inner` of its own."""

    def __init__(self, wrapped):
        self._wrapped = wrapped

    def __getattr__(self, name):
        return getattr(self._wrapped, name)

    def aggregate(self, state, value, weight):
        state, mean, metrics = self._wrapped.aggregate(state, value, weight)
        return state, mean, metrics | {"exact": fw.federated_sum(value)}


def test_a_wrapper_that_forwards_its_attributes_cannot_add_a_plain_sum():
    wrapper = Forwarding(dp())
    assert fw.aggregators.is_private(wrapper)
    assert_refused_at(lambda: fed_avg(wrapper), '"exact"')
    assert_refused_at(lambda: fw.privacy.spent(wrapper, delta=DELTA, rounds=1), '"exact"')


def test_a_budget_for_metrics_does_not_cover_a_round_that_sums_by_itself():
    server = fw.learning.Server(MODEL, aggregator=dp(metrics_clip=5.0))

    def one_round(state, cohort):
        local = MODEL.train(server.broadcast(state), cohort, optax.sgd(0.1))
        return state, {"delta": fw.federated_sum(local.delta)}

    assert_refused_at(lambda: server.process(one_round), "federated_sum(local.delta)")


def test_a_round_cannot_return_each_clients_tally():
    server = fw.learning.Server(MODEL, aggregator=dp())

    def one_round(state, cohort):
        local = MODEL.train(server.broadcast(state), cohort, optax.sgd(0.1))
        return server.update(state, server.aggregate(state, local)), local.tally

    assert_refused_at(lambda: server.process(one_round), "MODEL.train(")


def trained(process):
    return fw.experiment.train(process, DATA, 2, seed=0, delta=DELTA, progress=False)


@pytest.mark.filterwarnings("ignore:.*(drown|no epsilon|signal)")
def test_a_label_with_more_noise_than_the_program_does_not_lower_its_epsilon():
    process = fed_avg(dp(1.0))
    process.aggregator = dp(10.0)
    own = fw.privacy.epsilon(1.0, 1, 2, DELTA)
    assert verify(process, delta=DELTA, rounds=2).epsilon == pytest.approx(own)
    assert trained(process).privacy.epsilon == pytest.approx(own)


def test_a_label_on_a_program_with_no_noise_is_refused():
    process = fed_avg(None)
    process.aggregator = dp()
    assert_refused_at(lambda: verify(process, delta=DELTA), "fw.learning.fed_avg(")
    assert_refused_at(lambda: trained(process), "fw.learning.fed_avg(")


# Leaks that take a longer way round.


def stateful(one_round, kept):
    """A process with no state at the server, whose clients start with `kept`."""
    nothing = fw.federated_computation(lambda: fw.federated_value(0.0, fw.SERVER))
    types = "float32@SERVER", COHORT, fw.at_clients(fw.infer_type(kept))
    return fw.learning.LearningProcess(
        nothing,
        fw.federated_computation(one_round, *types),
        fw.jax_computation(lambda state: state, "float32"),
        fw.jax_computation(lambda state, params: params, "float32", "float32"),
        fw.federated_computation(lambda: fw.to_value(kept)),
    )


def noisy_count(cohort, contribution=size):
    return fw.federated_sum(sum_over_units(cohort, contribution, clip=1, noise_multiplier=1))


def test_state_is_followed_by_name_where_a_call_takes_it_by_name():
    def one_round(state, cohort, kept):
        sent, secret = fw.federated_sum(kept["own"]["a"]), fw.federated_map(total_of, cohort)
        reordered = fw.Struct(b=kept["own"]["a"], a=secret)
        return noisy_count(cohort), sent, fw.federated_zip((reordered,))

    process = stateful(one_round, {"own": {"a": 0.0, "b": 0.0}})
    state, _, kept = process.next(0.0, DATA.batches(2), [process.initialize_client()] * 3)
    assert process.next(state, DATA.batches(2), kept)[1] == 15  # the exact sum
    assert_refused_at(lambda: verify(process, delta=DELTA), 'kept["own"]["a"]')


def test_a_clients_index_cannot_reach_a_private_sum_through_its_state():
    """Without the first client, each of the others would send another value."""

    def one_round(state, cohort, index):
        total = sum_over_clients(index, clip=1, noise_multiplier=1)
        return state, total, fw.federated_client_index()

    with pytest.raises(fw.FedweaveError, match="changes the others' federated_client_index"):
        verify(stateful(one_round, 0), delta=DELTA)


def checked(x):
    def positive(x):
        assert x > 0
        return x

    return jax.pure_callback(positive, x, x)


def at_least_two(x):
    assert x.shape[0] > 1
    return x.sum()


@pytest.mark.parametrize("change", [lambda each: each, fw.compiler.fuse])
def test_a_contribution_cannot_call_back_into_python(change):
    check = fw.jax_computation(checked)
    each = change(fw.federated_computation(lambda rows: check(size(rows)), BATCH))
    count = fw.federated_computation(lambda cohort: noisy_count(cohort, each), COHORT)
    with pytest.raises(fw.FedweaveError, match="a unit's contribution has"):
        verify(count, delta=DELTA)


@pytest.mark.parametrize("step", [lambda x: checked(x.sum()), at_least_two])
def test_python_that_runs_on_a_secret_could_raise(step):
    @fw.federated_computation(fw.SequenceType(BATCH))
    def own(batches):
        return fw.sequence_reduce(batches, 0.0, lambda total, batch: total + step(batch["x"]))

    def one_round(state, cohort, kept):
        return state, noisy_count(cohort), fw.federated_map(own, cohort)

    with pytest.raises(fw.FedweaveError, match="could raise"):
        verify(stateful(one_round, 0.0), delta=DELTA)


def test_a_column_that_is_named_row_does_not_pass_for_one_row():
    @fw.federated_computation("{<row=int32[?],x=float32[?]>*}@CLIENTS")
    def count(cohort):
        own = sum_over_units(cohort, size, clip=1, noise_multiplier=1, unit="row")
        return fw.federated_sum(own)

    assert verify(count, delta=DELTA).unit == "one value of the column 'row'"
