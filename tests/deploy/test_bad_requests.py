"""Requests that are damaged, too large or prying: a standing site refuses them, and stays up."""

import collections
import contextlib
import hashlib
import random
import threading
import tracemalloc

import msgspec
import pytest
from msgspec.structs import replace

import fedweave as fw
from fedweave.deploy import transport
from fedweave.deploy.protocol import messages as m
from fedweave.deploy.protocol.offers import RELEASE, Offering
from fedweave.deploy.protocol.programs import BLUEPRINT
from fedweave.deploy.protocol.proposals import MOST_SCOPES
from fedweave.deploy.standing import site_file
from fedweave.deploy.standing.inbox import Inbox
from fedweave.deploy.standing.service import StandingSite
from fedweave.stats.pooling import blueprints
from tests.deploy.federations import PATIENCE, federation, plain_total, until
from tests.deploy.standing_sites import consortium, write_site
from tests.deploy.test_messages import mutated
from tests.stats.trials import trial

TABLE = trial().query("clinic in ['a', 'b']")[["clinic", "age", "sex", "ill", "time", "died"]]
OWN = {name: own.drop(columns="clinic") for name, own in TABLE.groupby("clinic")}
PIECES = [
    *("age", "sex", "ill", "ward", "`a b`", "'male'", "'2024-01-31'", "''", "0", "1", "1e999"),
    *("9" * 30, "+", "-", "/", "**", "==", "!=", "<", " in ", " and ", " not ", "(", ")", "[", "]"),
    *(",", "True", "log(", "C(", "isna(", "I(", "minimum(", "=", ".", "\0", "é", "(" * 200),
]  # fmt: skip


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    with consortium(tmp_path_factory.mktemp("sites"), OWN, approve=["standard"]) as running:
        yield running


@pytest.fixture(scope="module")
def offers(two):
    """Every step of some honest analyses."""
    found = []
    with two.hub() as hub, pytest.MonkeyPatch.context() as patch:
        offer, visits = hub._hub.offer, hub.dataset("visits")
        patch.setattr(hub._hub, "offer", lambda each: found.append(each) or offer(each))
        fw.stats.crosstab(visits, "sex", "ill", where="age > 40")
        fw.stats.cox(visits, duration="time", event="died", formula="sex + age", by_site=True)
    return [m.Offer(e.manifest, [*map(b"".join, e.files)], {}, e.proposal) for e in found]


def unconnected(two, folder, **policy):
    """Site a again, with a folder of its own."""
    file = site_file.read(write_site(folder, "a", two.address, OWN["a"], **policy))
    (folder / "a").symlink_to(two.folder / "a"), (folder / "roster.toml").symlink_to(two.roster)
    (folder / "at-a").mkdir()
    return StandingSite(file, lambda _: None)


def sealed(offer):
    """With the hashes that its parts now have."""
    programs = [hashlib.sha256(file).hexdigest() for file in offer.programs]
    proposal = offer.proposal.hash if offer.proposal else ""
    return replace(offer, manifest=replace(offer.manifest, programs=programs, proposal=proposal))


def rewritten(offer, old, new):
    """With another expression, wherever it had `old`."""
    text = msgspec.json.encode(offer).replace(*map(msgspec.json.encode, [old, new]))
    return sealed(msgspec.json.decode(text, type=m.Offer))


def blueprint(query, batch_type):
    return BLUEPRINT + msgspec.json.encode(
        {"query": query, "batch_type": batch_type, "secure": False}
    )


def fuzzed(rng, offer):
    def again(value):
        tree = mutated(rng, msgspec.json.decode(msgspec.json.encode(value)))
        return msgspec.json.decode(msgspec.json.encode(tree), type=type(value))

    if (part := rng.choice(["manifest", "proposal", "programs", "expression"])) == "expression":
        old = rng.choice(offer.proposal.scopes[0].census.variables)
        return rewritten(offer, old, "".join(rng.choices(PIECES, k=rng.randrange(1, 6))))
    if part == "programs":
        tree = msgspec.json.decode(rng.choice(offer.programs).removeprefix(BLUEPRINT))
        return sealed(
            replace(offer, programs=[BLUEPRINT + msgspec.json.encode(mutated(rng, tree))])
        )
    return sealed(replace(offer, **{part: again(getattr(offer, part))}))


def test_a_fuzzed_offer_gets_an_answer_and_no_raw_error(two, offers, tmp_path, monkeypatch):
    site, rng = unconnected(two, tmp_path, approve=["standard"]), random.Random(0)
    answers, errors, reviewed = collections.Counter(), [], site._reviewed

    def noted(offer):
        try:
            errors.append((review := reviewed(offer)).fault)
            assert review.text
        except Exception as error:
            errors.append(error)
            raise
        return review

    monkeypatch.setattr(site, "_reviewed", noted)
    for _ in range(1200):
        with contextlib.suppress(msgspec.DecodeError):
            offer = fuzzed(rng, rng.choice(offers))
            answer = m.decode(site._audited(site._answer(m.Message("ticket", offer)))).body
            answers[type(answer)] += 1
    assert not {repr(e) for e in errors if e and not isinstance(e, fw.FedweaveError)}
    assert answers.keys() == {m.Ready, m.Pending, m.Refused} and answers.total() > 400
    assert site._offered(offers[0]) == m.Ready()


@pytest.mark.parametrize(
    ("query", "batch_type", "why"),
    [
        ({"type": "Products", "width": 10**6}, "<x=float64[?,1000000]>", "bytes a row"),
        ({"type": "AtRisk", "groups": 10**5, "times": 10**5}, "<group=int32[?]>", "cells"),
        ({"type": "CellCounts", "groups": 1, "levels": [2**40]}, "<group=int32[?]>", "a size"),
        ({"type": "CellCounts", "groups": 9, "levels": [10**6] * 99}, "<group=int32[?]>", "cells"),
        ({"type": "RowCounts"}, f"<{','.join(f'c{k}=bool[?]' for k in range(2001))}>", "columns"),
        ({"type": "RowCounts"}, " " * 2**17, "a blueprint has at most"),
    ],
    ids=range(6),
)
def test_a_query_past_a_limit_is_never_traced(
    two, offers, tmp_path, monkeypatch, query, batch_type, why
):
    monkeypatch.setattr(blueprints, "program_of", None)
    offer = sealed(replace(offers[0], programs=[blueprint(query, batch_type)]))
    assert why in unconnected(two, tmp_path)._offered(offer).reason


def test_a_large_sketch_and_too_many_programs_or_terms_are_refused_in_little_memory(
    two, offers, tmp_path
):
    site, first = unconnected(two, tmp_path), offers[0]
    sketch = {"type": "LabelSketch", "capacity": 2**20, "longest": 2**20, "most_rows": 1}
    for offer, why in [
        (replace(first, programs=[blueprint(sketch, "<labels0=str[?]>")]), "blueprint is refused"),
        (replace(first, programs=first.programs * 101), "at most 100 programs"),
        (rewritten(first, "age > 40", " " * 10**6), "bytes beside its programs"),
    ]:
        offer = sealed(offer)
        tracemalloc.start()
        reason, (_, peak) = site._offered(offer).reason, tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert why in reason and peak < 30e6


def test_an_offer_that_cannot_be_read_is_refused_on_the_same_connection(two, offers, monkeypatch):
    first = offers[0]
    many = replace(first.proposal, scopes=first.proposal.scopes * (MOST_SCOPES + 1))
    with two.hub() as hub:
        visits, hub._manifest = hub.dataset("visits"), first.manifest
        links = {**hub._hub._links}
        for site in two.sites.values():
            monkeypatch.setattr(site._connection, "_limit", 10**6)
        for files, proposal, why in [
            ([first.programs], many, "length <= 200.*upgrade this site"),
            ([[bytes(3 * m.CHUNK_BYTES)]], None, "past the limit of 1,000,000"),
        ]:
            hub._hub.offer(Offering(replace(first.manifest, run=why), files, {}, proposal))
            with pytest.raises(fw.FedweaveError, match=why):
                hub.wait(PATIENCE)
        assert fw.stats.crosstab(visits, "sex", "ill").nobs == len(TABLE)
        assert hub._hub._links == links


@pytest.mark.parametrize("change", [{"size": 1, "steps": 1}, {"drop_last": True}, {"epochs": 2}])
def test_a_statistic_of_some_of_the_batches_is_not_standard(two, offers, tmp_path, change):
    site, last = unconnected(two, tmp_path, approve=["standard"]), offers[-1]
    source = last.manifest.sources["visits"]
    source = replace(source, batchings=[replace(source.batchings[0], **change)])
    offer = replace(last, manifest=replace(last.manifest, sources={"visits": source}))
    assert site._offered(last) == m.Ready() and isinstance(site._offered(offer), m.Pending)


@pytest.mark.parametrize("is_empty", [False, True], ids=["a statistic", "no program"])
def test_until_it_is_approved_no_refusal_tells_of_the_rows(two, offers, tmp_path, is_empty):
    site = unconnected(two, tmp_path, approve=["private"], epsilon=1, delta=1e-5)
    first = replace(offers[0], programs=[], proposal=None) if is_empty else offers[0]
    inbox, oldest = Inbox(tmp_path / "at-a"), OWN["a"].age.max()
    for where, why in [
        (f"age >= {oldest}", m.WITHHELD),
        (f"2 * (age >= {oldest})", "does not fit"),  # which is no truth, if anyone is that old
    ]:
        offer = rewritten(first, "age > 40", where)
        waiting = site._offered(offer)
        assert isinstance(waiting, m.Pending)
        letter = inbox.find(waiting.id)
        assert "will still refuse" in letter.review
        inbox.decide(letter, "approved")
        assert why in site._offered(offer).reason


def test_a_statistic_whose_offer_was_replaced_is_not_run_on_the_others_rows(two, monkeypatch):
    with two.hub() as hub:
        visits, wait = hub.dataset("visits"), hub._await_approval

        def interrupted(**options):
            monkeypatch.undo()
            with monkeypatch.context() as patch, contextlib.suppress(ZeroDivisionError):
                patch.setattr(hub, "run", lambda *_: 1 / 0)
                fw.stats.crosstab(visits, "sex", "ill", where="age > 60")
            return wait(**options)

        monkeypatch.setattr(hub, "_await_approval", interrupted)
        with pytest.raises(fw.FedweaveError, match="takes one at a time"):
            fw.stats.crosstab(visits, "sex", "ill", where="age > 40")


def test_a_damaged_letter_is_named_and_standard_requests_go_on(two, offers, tmp_path):
    site, rng = unconnected(two, tmp_path, approve=["standard"]), random.Random(0)
    other, inbox = sealed(replace(offers[0], proposal=None)), Inbox(tmp_path / "at-a")
    pending = site._offered(other)
    [path] = (tmp_path / "at-a/inbox").iterdir()
    whole, refused = path.read_bytes(), 0
    for _ in range(300):
        start, tree = rng.randrange(len(whole)), mutated(rng, msgspec.json.decode(whole))
        cut = whole[:start] + rng.randbytes(2) + whole[start + rng.choice([1, 10**6]) :]
        path.write_bytes(rng.choice([cut, msgspec.json.encode(tree)]))
        try:
            assert inbox.find(pending.id).id == path.stem
        except fw.FedweaveError as error:
            assert path.name in error.message and "use its inbox" in site._offered(other).reason
            refused += 1
    assert refused > 100 and site._offered(offers[0]) == m.Ready()


@pytest.mark.parametrize(("header", "why"), [(RELEASE, "only joined"), ("none", "Upgrade that")])
def test_a_site_that_only_joined_is_told_apart(tmp_path, monkeypatch, header, why):
    monkeypatch.setattr(transport, "RELEASE", header)  # Release 0.1.0 sets none.
    with federation(tmp_path, ["a", "b"]) as real:
        real.begin(plain_total)
        with pytest.raises(fw.FedweaveError, match=f"'a': It .*{why}"):
            real.coordinator.dataset("visits")


def test_a_site_dials_every_two_seconds_however_long_nobody_listens(two, tmp_path):
    site, pauses = unconnected(two, tmp_path), []
    serving = threading.Thread(target=site.serve)

    class Hurried(threading.Event):
        def wait(self, seconds):
            if threading.current_thread() is not serving:
                return super().wait(seconds)
            return pauses.append(seconds)

    site._stopped = Hurried()
    serving.start()
    until(lambda: len(pauses) > 30)
    site.stop(), serving.join(PATIENCE)
    assert 1 < max(pauses) <= 2 and not serving.is_alive()
