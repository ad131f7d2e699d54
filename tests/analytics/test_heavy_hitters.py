import collections
import hashlib
import math
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedweave as fw
from fedweave import analytics
from fedweave.analytics import sketch, thresholding
from tests.analytics.table import cohort_of, dp
from tests.needs import public_data

X = "<x=str[?]>"


def run(statistic, *clients, seed=0):
    """The counts by string, in the order given, and whether they are complete."""
    with fw.using(seed=seed):
        found = statistic(cohort_of(*clients, size=1000, dtype=object))["x"]
    return dict(zip(found["strings"], found["counts"].tolist(), strict=True)), found["complete"]


@pytest.mark.parametrize("protection", [None, analytics.secure()])
def test_any_text_is_counted_as_it_is_and_long_text_is_marked(backend, protection):
    statistic = analytics.heavy_hitters(X, capacity=10, max_bytes=7, protection=protection)
    counts, complete = run(
        statistic,
        ["a", "a\0", "", "🙂", "東京都", "\ud800"],
        ["a", "東京タワー", "a", "seven77", "seven777"],
    )
    expected = {"a": 3, "東京…": 2, "a\0": 1, "seven77": 1, "seven77…": 1, "\ud800": 1, "🙂": 1}
    assert complete and list(counts.items()) == list(expected.items())


def test_votes_and_top():
    statistic = analytics.heavy_hitters(X, per_client=2, top=2)
    assert run(statistic, list("aaaabbc"), list("bcc"), list("b")) == ({"b": 3, "a": 1}, True)


def test_an_overfull_sketch_says_so_and_what_it_gives_is_exact():
    words = [f"w{k}" for k in range(380) for _ in range(1 + k % 3)]
    counts, complete = run(analytics.heavy_hitters(X, capacity=50), words)
    assert counts and not complete
    assert counts.items() < collections.Counter(words).items()


def test_a_secure_count_that_would_not_fit_is_refused():
    statistic = analytics.heavy_hitters(X, protection=analytics.secure(max_rows=2))
    with pytest.raises(fw.FedweaveError, match="max_rows=2"):
        run(statistic, ["a"] * 500)


@given(
    st.lists(st.dictionaries(st.text(min_size=1), st.integers(1, 2**28), max_size=9), max_size=4)
)
def test_sketches_add_up(clients):
    shape, expected = (5, 60, sketch.words_for(9)), collections.Counter()
    total = np.zeros(shape, np.int64)
    for client in clients:
        counts = {sketch.shortened(string, 9): count for string, count in client.items()}
        expected.update(counts)
        total += sketch.sketched(counts, b"key", shape)
    assert sketch.peeled(total, b"key") == (expected, True)


def test_the_sketch_of_version_1_does_not_change():
    words = sketch.sketched({"a": 2, "東京": 1}, b"key", (3, 5, 6)).astype("<i8")
    assert hashlib.sha256(words.tobytes()).hexdigest()[:16] == "211ae4f9116c61e5"


@pytest.mark.parametrize("capacity", [2, 10, 30, 100, 300, 1000, 100_000])
def test_a_sketch_at_capacity_is_all_but_always_readable(capacity):
    release = thresholding.open_release(capacity)
    assert thresholding.log_stall(capacity, release.tables, release.cells) < math.log(1e-4)


def test_the_bound_on_stalling_holds():
    counts, shape = dict.fromkeys("abcdef", 1), (3, 12, 4)
    keys = [b"%d" % k for k in range(1500)]
    stalls = [not sketch.peeled(sketch.sketched(counts, key, shape), key)[1] for key in keys]
    assert 0 < np.mean(stalls) < math.exp(thresholding.log_stall(6, 3, 12)) < 1


@pytest.fixture(scope="module", params=[False, True])
def private(request):
    protection = dp(max_rows=2, secure=request.param)
    return analytics.heavy_hitters(X, capacity=20, max_bytes=8, protection=protection)


def test_a_rare_string_is_not_shown_however_often_its_client_repeats_it(private):
    counts, complete = run(private, *[["common"]] * 60, ["secret"] * 10_000)
    assert complete and list(counts) == ["common"]
    assert private.guarantee.epsilon == fw.privacy.epsilon(2, 1, 1, 1e-6 / 2)
    assert abs(counts["common"] - 60) < 4 * private.noise_stddev


def test_the_threshold_spends_its_share_of_delta(private):
    passes = math.erfc((private.threshold - 1) / private.noise_stddev / math.sqrt(2)) / 2
    assert 2 * passes == pytest.approx(1e-6 / 4)


def test_a_hostile_client_moves_max_rows_counts_by_one(private):
    honest = [["a", "b"], ["c", "d"]] * 40
    before, _ = run(private, *honest)
    after, complete = run(private, *honest, [*"abcd" * 25_000, *map(str, range(50_000))])
    assert complete and [after[s] - before[s] for s in "abcd"] == [1, 1, 0, 0]


def test_a_private_sketch_that_is_too_full_shows_nothing_though_it_could_be_read(private):
    rare = [[f"{k}", f"-{k}"] for k in range(250)]
    assert run(private, *[["common"]] * 60, *rare) == ({}, False)


@pytest.fixture(scope="module")
def speakers():
    plays = public_data("shakespeare/tinyshakespeare.txt")
    words = collections.defaultdict(list)
    for speech in plays.read_text("utf-8").split("\n\n"):
        speaker, _, lines = speech.strip().partition("\n")
        words[speaker] += re.findall(r"[a-z']+", lines.lower())
    return list(words.values())


def test_every_word_of_shakespeare(speakers):
    pooled = collections.Counter(word for words in speakers for word in words)
    statistic = analytics.heavy_hitters(X, capacity=13_000, max_bytes=20)
    counts, complete = run(statistic, *speakers)
    assert complete and counts == pooled and list(counts)[:2] == ["the", "and"]


def test_shakespeares_commonest_words_privately(speakers):
    votes = collections.Counter()
    for own in map(collections.Counter, speakers):
        votes.update(sorted(own, key=lambda word: (-own[word], word))[:4])
    protection = dp(max_rows=4, secure=True)
    statistic = analytics.heavy_hitters(X, capacity=300, max_bytes=20, protection=protection)
    counts, complete = run(statistic, *speakers)
    slack = 4 * statistic.noise_stddev
    assert complete and all(abs(count - votes[word]) < slack for word, count in counts.items())
    assert (
        {"the", "and"} <= {w for w in votes if votes[w] > statistic.threshold + slack} <= {*counts}
    )
