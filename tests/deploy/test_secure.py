"""The secure sum's state machines and rings, with no network: every message is encoded."""

import dataclasses

import numpy as np
import pytest
from msgspec.structs import replace

import fedweave as fw
from fedweave.deploy import Roster
from fedweave.deploy.protocol import messages, shamir
from fedweave.deploy.protocol.masks import Terms
from fedweave.deploy.protocol.messages import (
    AllKeys,
    Masked,
    Message,
    Revealed,
    Shares,
    Unmask,
    Violation,
)
from fedweave.deploy.protocol.rings import Rings
from fedweave.deploy.protocol.secure_server import SecureServer
from fedweave.deploy.protocol.secure_site import SecureSite
from fedweave.passes.routines import Aggregation, Var
from tests.deploy.federations import parties

NAMES = [*"abcde"]
KEYS, SHARES, MASKED, CONSENT, REVEALED = STEPS = range(5)


@pytest.fixture(scope="module")
def people(tmp_path_factory):
    identities, roster = parties(tmp_path_factory.mktemp("parties"), NAMES)
    return identities, Roster(roster).sites


def wire(body):
    return messages.decode(messages.encode(Message("ticket", body))).body


def drawn(length=7):
    rng = np.random.default_rng(0)
    return {
        name: [
            rng.integers(2**32, size=length, dtype="<u4"),
            rng.integers(2**64, size=3, dtype="<u8"),
        ]
        for name in NAMES
    }


def sum_of(vectors, names):
    return [sum(vectors[name][ring] for name in names).tolist() for ring in range(2)]


class Sum:
    def __init__(self, people, vectors=None, threshold=3, about=b"round 1"):
        identities, certificates = people
        self.vectors = vectors or drawn()
        layout = [(vector.dtype.str, len(vector)) for vector in self.vectors["a"]]
        self.terms = Terms(about, NAMES, threshold, layout, certificates)
        self.server, self.requests = SecureServer(self.terms), dict.fromkeys(NAMES)
        self.sites = {
            name: SecureSite(self.terms, name, identities[name]._sign, [v.copy() for v in own])
            for name, own in self.vectors.items()
        }

    def answer(self, name):
        site, request = self.sites[name], self.requests[name]
        return wire(site.keys if request is None else site.answer(wire(request)))

    def step(self, silent=(), altered=lambda name, answer: answer):
        for name in self.requests.keys() - {*silent}:
            self.server.accept(name, altered(name, self.answer(name)))
        self.requests = self.server.advance()

    def up_to(self, step):
        for _ in range(step):
            self.step()
        return self

    def finished(self, dropping=None):
        """`dropping` has the step at which a site falls silent."""
        for step in STEPS:
            self.step([name for name, at in (dropping or {}).items() if at == step])
        assert not self.requests
        return [total.tolist() for total in self.server.totals]


def test_any_threshold_of_the_shares_gives_the_secret_and_fewer_do_not():
    secret = shamir.new_secret()
    shares = dict(enumerate(shamir.shares(secret, 3, range(1, 7)), 1))

    def recovered(places):
        return shamir.recovered([shares[place] for place in places], shamir.weights(places))

    assert recovered([1, 2, 3]) == recovered([6, 2, 5]) == recovered([1, 3, 4, 6]) == secret
    assert recovered([1, 2]) != secret


def test_masks_cancel_over_vectors_longer_than_a_buffer(people):
    run = Sum(people, drawn(70_001))
    assert run.finished() == sum_of(run.vectors, NAMES)


@pytest.mark.parametrize("first", STEPS)
@pytest.mark.parametrize("second", STEPS)
def test_dropouts_leave_the_exact_sum_of_those_whose_values_came(people, first, second):
    run, dropping = Sum(people), {"a": first, "d": second}
    totals = run.finished(dropping)
    assert run.server.counted == [name for name in NAMES if dropping.get(name, REVEALED) > MASKED]
    assert totals == sum_of(run.vectors, run.server.counted)


@pytest.mark.parametrize("step", STEPS)
def test_one_dropout_too_many_fails_the_round(people, step):
    run = Sum(people)
    with pytest.raises(Violation, match="Only 2 sites are left"):
        run.finished({"a": KEYS, "b": step, "e": step})
    assert run.server.counted == []


@pytest.mark.parametrize("whose", ["b", "e"], ids=["a seed", "a mask key"])
def test_a_wrong_share_fails_the_round(people, whose):
    def lying(name, answer):
        return Revealed(answer.shares | {whose: shamir.new_secret()}) if name == "a" else answer

    run = Sum(people).up_to(MASKED)
    run.step(silent="e")
    run.step()
    with pytest.raises(Violation, match=f"shares of '{whose}' do not give the secret"):
        run.step(altered=lying)
    assert run.server.counted == []


@pytest.mark.parametrize(
    ("step", "spoil", "said"),
    [
        (KEYS, lambda keys: replace(keys, mask=keys.channel), "forged"),
        (SHARES, lambda _: Shares({"b": bytes(80)}), "one for each"),
        (MASKED, lambda masked: Masked([masked.vectors[0], b""]), "wrong size"),
        (MASKED, lambda _: Shares({}), "out of turn"),
        (CONSENT, lambda consent: replace(consent, signature=b"0"), "forged"),
        (REVEALED, lambda _: Revealed({}), "one for each"),
    ],
)
def test_a_refused_answer_changes_nothing(people, step, spoil, said):
    run = Sum(people).up_to(step)
    with pytest.raises(Violation, match=said):
        run.server.accept("a", spoil(run.answer("a")))
    run.step(silent="a")
    while run.requests:
        run.step()
    assert run.server.counted == NAMES[step <= MASKED :]
    assert [t.tolist() for t in run.server.totals] == sum_of(run.vectors, run.server.counted)


def test_masked_values_are_added_once(people):
    run = Sum(people).up_to(MASKED)
    run.server.accept("a", masked := run.answer("a"))
    with pytest.raises(Violation, match="out of turn"):
        run.server.accept("a", masked)


def test_the_coordinator_refuses_a_signed_key_of_low_order(people):
    run = Sum(people)
    keys = replace(run.sites["a"].keys, mask=bytes(32))
    signature = people[0]["a"]._sign(run.terms.of_keys("a", keys))
    with pytest.raises(Violation, match="low order"):
        run.server.accept("a", replace(keys, signature=signature))


@pytest.mark.parametrize("forgery", ["altered", "signed by the coordinator", "of another round"])
def test_a_site_refuses_a_forged_round_key(people, forgery):
    run = Sum(people).up_to(SHARES)
    keys, other = run.requests["a"].keys, Sum(people, about=b"round 2").sites["b"].keys
    forged = {
        "altered": replace(keys["b"], mask=other.mask),
        "signed by the coordinator": replace(
            other, signature=people[0]["hub"]._sign(run.terms.of_keys("b", other))
        ),
        "of another round": other,
    }[forgery]
    with pytest.raises(Violation, match="round key of 'b' is forged"):
        run.sites["a"].answer(wire(AllKeys(keys | {"b": forged})))
    with pytest.raises(Violation, match="out of turn"):  # A refusal is final.
        run.answer("a")


def _only(mapping, names):
    return {name: mapping[name] for name in names}


@pytest.mark.parametrize(
    ("step", "spoil", "said"),
    [
        (SHARES, lambda r: AllKeys(_only(r.keys, "ab")), "Only 2 sites sent keys"),
        (SHARES, lambda r: AllKeys(r.keys | {"z": r.keys["b"]}), "stranger"),
        (MASKED, lambda r: Shares(_only(r.sealed, "b")), "Only 2 sites sent shares"),
        (MASKED, lambda r: Shares(r.sealed | {"b": r.sealed["c"]}), "from 'b' are forged"),
        (CONSENT, lambda r: replace(r, names=["a", "b"]), "Only 2 sites sent values"),
        (CONSENT, lambda r: replace(r, names=["a", "b", "b"]), "stranger"),
        (CONSENT, lambda r: replace(r, names=["b", "c", "d"]), "lacks this site"),
        (REVEALED, lambda r: replace(r, keys_of=["b"]), "Both kinds of share for 'b'"),
        (REVEALED, lambda r: Unmask(NAMES[:4], ["e"], r.consents), "not those of the list"),
        (REVEALED, lambda r: replace(r, consents=_only(r.consents, "ab")), "Only 2 sites signed"),
    ],
)
def test_a_site_refuses_what_could_unmask_a_peer(people, step, spoil, said):
    run = Sum(people).up_to(step)
    with pytest.raises(Violation, match=said):
        run.sites["a"].answer(wire(spoil(run.requests["a"])))


def test_sites_that_were_told_of_different_survivors_reveal_nothing(people):
    run = Sum(people).up_to(CONSENT)
    run.requests["b"] = replace(run.requests["b"], names=NAMES[:4])
    consents = {name: run.answer(name).signature for name in "abc"}
    with pytest.raises(Violation, match="consent of 'b' is forged"):
        run.sites["a"].answer(Unmask(NAMES, [], consents))


@pytest.mark.parametrize("step", STEPS[1:])
def test_a_site_answers_each_step_once(people, step):
    run = Sum(people).up_to(step)
    run.answer("a")
    with pytest.raises(Violation, match="out of turn"):
        run.answer("a")


@pytest.mark.parametrize("threshold", [0, 1, 2, 5])
def test_a_site_insists_on_a_threshold_above_half(people, threshold):
    terms = dataclasses.replace(Sum(people).terms, cohort=NAMES[:4], threshold=threshold)
    with pytest.raises(Violation, match="must be above half"):
        SecureSite(terms, "a", people[0]["a"]._sign, [])


def looks_uniform(vector):
    """Chi-squared, for each byte of the words: 255 degrees of freedom, to eight deviations."""
    columns = vector.view(np.uint8).reshape(len(vector), -1).T
    counts, expected = np.array([np.bincount(c, minlength=256) for c in columns]), len(vector) / 256
    return bool((abs(((counts - expected) ** 2 / expected).sum(1) - 255) < 8 * 510**0.5).all())


def test_a_masked_vector_looks_uniform_and_so_does_the_difference_of_two(people):
    own = [np.arange(20_000, dtype=dtype) % 7 for dtype in ("<u4", "<u8")]
    # Even on the same terms, as if a coordinator had used a round's name twice.
    first, second = (Sum(people, dict.fromkeys(NAMES, own)).up_to(MASKED).answer("a") for _ in "12")
    for plain, *sent in zip(own, first.vectors, second.vectors, strict=True):
        one, other = (np.frombuffer(data, plain.dtype) for data in sent)
        assert looks_uniform(one) and looks_uniform(one - other)
        assert not looks_uniform(plain)


SUM, BITWIDTH, MODULAR = (
    f"federated_secure_{name}" for name in ("sum", "sum_bitwidth", "modular_sum")
)


def rings_for(*sums, failures=1):
    """Each of `sums` is an operator, the type of its one tensor, and its parameter."""
    held, made = {}, []
    for operator, notation, number in sums:
        sent, parameter = Var(fw.to_type(notation), True), Var(fw.to_type("uint64"), False)
        held[parameter] = np.uint64(number)
        made.append(Aggregation(operator, sent.type, (sent,), (), (), None, None, (), (parameter,)))
    return Rings(made, held, len(NAMES), failures)


def totals_of(people, packed):
    run = Sum(people, dict(zip(NAMES, packed, strict=True)))
    run.finished()
    return run.server.totals


@pytest.mark.parametrize(
    ("operator", "dtype", "parameter", "most", "ring"),
    [
        (SUM, "uint32", 2**32 // 5, 2**32 // 5, 0),
        (SUM, "int64", 2**32 // 5 + 1, 2**32 // 5 + 1, 1),
        (SUM, "uint64", 2**64 // 5, 2**64 // 5, 1),
        (SUM, "int16", 2**63, 6000, 0),
        (SUM, "int32", 0, 0, 0),
        (BITWIDTH, "uint32", 29, 2**29 - 1, 0),
        (BITWIDTH, "int64", 30, 2**30 - 1, 1),
        (MODULAR, "int32", 1, 0, 0),
        (MODULAR, "int8", 128, 127, 0),
        (MODULAR, "uint32", 2**32, 2**32 - 1, 0),
        (MODULAR, "int64", 2**63, 2**63 - 1, 1),
        (MODULAR, "int32", 7, 6, 1),
        (MODULAR, "int64", 2**43 - 1, 2**43 - 2, 1),
    ],
)
def test_each_secure_sum_is_exact_in_the_narrowest_ring(
    people, operator, dtype, parameter, most, ring
):
    rings = rings_for((operator, f"{dtype}[2,3]", parameter))
    values = np.random.default_rng(1).integers(most + 1, size=(5, 2, 3), dtype=dtype)
    values[:, 0, 0] = most
    [found] = rings.unpacked(totals_of(people, [rings.packed([own]) for own in values]))
    exact = values.astype(object).sum(0)
    assert found.tolist() == (exact % parameter if operator == MODULAR else exact).tolist()
    assert found.dtype == dtype
    assert [length for _, length in rings.vectors] == [[7, 0], [1, 6]][ring]


def test_sums_share_the_rings_and_failed_checks_are_counted_inside(people):
    sums = (
        (SUM, "int32[2]", 9),
        (MODULAR, "int32", 7),
        (BITWIDTH, "int64", 40),
        (MODULAR, "int8", 4),
    )
    rings, own = rings_for(*sums, failures=3), [np.array([1, 9]), 6, 2**39, 3]
    packed = [rings.packed(values) for values in (own, None, own, None, own)]
    totals = totals_of(people, packed)
    assert rings.failures(totals) == 2 and totals[0][:3].tolist() == [2, 0, 0]
    assert [leaf.tolist() for leaf in rings.unpacked(totals)] == [[3, 27], 4, 3 * 2**39, 1]


def test_a_modular_sum_does_not_show_how_often_it_wrapped(people):
    def seen(modulus, own):
        rings = rings_for((MODULAR, "int32[100]", modulus), failures=0)
        return np.concatenate(totals_of(people, [rings.packed([np.full(100, x)]) for x in own]))

    assert seen(8, [7, 7, 1, 1, 0]).tolist() == seen(8, [0] * 5).tolist()
    hidden = seen(7, [6, 6, 1, 1, 0])
    assert len({*hidden.tolist()}) == 100 and not (hidden % 7).any()


def test_a_total_that_does_not_fit_its_type_raises(people):
    rings = rings_for((SUM, "int8", 100))
    with pytest.raises(fw.FedweaveError, match="does not fit in int8"):
        rings.unpacked(totals_of(people, [rings.packed([26])] * 5))


@pytest.mark.parametrize(
    ("unfit", "said"),
    [
        ((SUM, "uint64", 2**64 // 5 + 1), "of value over 5 sites needs 65 bits"),
        ((BITWIDTH, "uint64", 64), "needs 67 bits"),
        ((MODULAR, "int64", 2**44 - 1), "needs 65 bits.*power of two"),
        ((MODULAR, "int64", 0), "cannot take 0"),
        ((BITWIDTH, "int64", 2**60), "cannot take"),
    ],
)
def test_the_bit_budget_is_refused_before_the_round(unfit, said):
    with pytest.raises(fw.FedweaveError, match=said):
        rings_for(unfit)
