"""The most frequent strings, found by summing sketches, so that the server needs no dictionary."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

import fedweave as fw
from fedweave.analytics import sketch, thresholding
from fedweave.analytics.columns import STRINGS, Columns, Names
from fedweave.analytics.protection import Protection, resolved
from fedweave.analytics.statistic import Statistic
from fedweave.analytics.thresholding import MOST_WORDS, Release, require_fit
from fedweave.errors import FedweaveValueError, require_count
from fedweave.privacy.noise import gaussian_noise
from fedweave.privacy.operators import claimed
from fedweave.types import Array

ENCODE, REPORT = "fedweave.analytics.sketch.v1", "fedweave.analytics.heavy_hitters.v1"

_RESULT = {"strings": "str[?]", "counts": "int64[?]", "complete": "bool"}
_UNPROVED = (
    "the heavy hitters' votes, noise and threshold are Python functions, which cannot be checked"
)


def heavy_hitters(
    batch_type: Any,
    columns: Names = None,
    *,
    capacity: int = 1000,
    max_bytes: int = 32,
    per_client: int | None = None,
    top: int | None = None,
    protection: Protection | None = None,
) -> Statistic:
    """Builds the most frequent strings of each text column, with their counts.

    Each client sends an invertible Bloom lookup table. These add up, and the server reads the
    strings from their sum, with no dictionary. If the result is not `complete`, any string may be
    absent, but without DP the counts that it gives are exact.

    DP always counts clients, with `per_client` at most `max_rows`. Counts get Gaussian noise of
    `noise_stddev`, and are rounded. A string is shown only above the statistic's `threshold`, and a
    sketch that is too full shows none. `fw.privacy.verify` cannot check that rule, so the guarantee
    has `verified=False`.

    Args:
        batch_type: The type of one batch, usually `data.batch_type`.
        columns: A column's name, or a list of names. By default, every text column.
        capacity: The number of distinct strings in the whole cohort that the sketch has room for.
            Up to it, all but 1 of 10,000 calls are `complete`, and each call hashes afresh.
        max_bytes: A longer string, in UTF-8, is cut between characters and ends in "…".
        per_client: If given, clients are counted and not rows: each votes once for each of this
            many of its own most frequent strings.
        top: The most strings to give. By default, all.
        protection: `secure(...)` or `dp(...)`, which need no ranges. By default, none.

    Returns:
        A statistic that gives `{column: {"strings": ..., "counts": ..., "complete": ...}}`, with
            the most frequent string first.

    Raises:
        FedweaveError: If a client's sketch would take more than a GiB, or the unit of DP is not the
            whole client.

    References:
        Goodrich and Mitzenmacher, "Invertible Bloom Lookup Tables", 2011.

    Examples:
        >>> cities = {"city": ["Oslo", "Lima", "Oslo"]}
        >>> data = fw.data.ClientData.from_arrays(cities, clients=["a", "a", "b"])
        >>> with fw.using(seed=0):
        ...     found = fw.analytics.heavy_hitters(data.batch_type)(data.batches(100))["city"]
        >>> found["strings"].tolist(), found["counts"].tolist()
        (['Oslo', 'Lima'], [2, 1])
    """
    chosen, protection = Columns(batch_type, columns, (STRINGS,)), resolved(protection)
    if protection.at_clients:
        raise FedweaveValueError(
            f"heavy_hitters protects only whole clients, got unit={protection.unit!r}: a client's "
            "sketch shows its strings to the server. Ask for a histogram of declared categories."
        )
    words = sketch.words_for(require_count("max_bytes", max_bytes, 1))
    capacity = require_fit(1, require_count("capacity", capacity, 1), words)
    votes = 0 if per_client is None else require_count("per_client", per_client, 1)
    shown = MOST_WORDS if top is None else min(require_count("top", top, 1), MOST_WORDS)
    release, noise = thresholding.open_release(capacity), None
    if budget := protection.budget:
        votes = min(votes or protection.max_rows, protection.max_rows)
        count = len(chosen.types)
        release, noise = thresholding.private_release(budget, capacity, votes, count, words)
    require_fit(release.tables, release.cells, words)
    shape = (release.tables, release.cells, words)
    at_client = fw.python_computation(encode, result=fw.TensorType("int64", shape), name=ENCODE)
    at_server = fw.python_computation(report, result=_RESULT, name=REPORT)

    def of_column(cohort: fw.Value, name: str) -> fw.Value:
        key = fw.federated_entropy(fw.SERVER, (8,))
        column = fw.sequence_map(fw.federated_computation(lambda batch: batch[name]), cohort)
        options = fw.federated_value(np.array([max_bytes, votes, *shape], np.int64), fw.CLIENTS)
        sketches = fw.federated_map(at_client, (column, fw.federated_broadcast(key), options))
        if protection.secure:
            most = votes if noise else protection.max_rows * math.prod(chosen.shapes[name])
            total = fw.federated_secure_sum(sketches, min(most, 2**31) * (sketch.WORD - 1))
        else:
            total = fw.federated_sum(sketches)
        if noise:
            draws = gaussian_noise(fw.TensorType("float64", [release.cells + 1]), noise.stddev)
        else:
            draws = fw.federated_value(np.zeros(0), fw.SERVER)
        rule = fw.federated_value(np.array([shown, *release], np.float64), fw.SERVER)
        return fw.federated_map(at_server, (total, key, draws, rule))

    def body(cohort: fw.Value) -> fw.Value:
        found = fw.federated_zip({name: of_column(cohort, name) for name in chosen.types})
        if not (budget and noise):
            return found
        return claimed(found, epsilon=noise.epsilon, delta=budget.delta, reason=_UNPROVED)

    return Statistic("heavy_hitters", chosen, body, protection, noise, release.threshold)


def encode(batches: Iterable[Array], key: Array, options: Array) -> Array:
    """A client's sketch."""
    max_bytes, votes, *shape = options.tolist()
    whole = Counter(string for batch in batches for string in batch.flat if string)
    counts: Counter[str] = Counter()
    for string, count in whole.items():
        counts[sketch.shortened(string, max_bytes)] += count
    if votes:
        counts = Counter(_ranked(counts)[:votes])
    return sketch.sketched(counts, key.astype("<u4").tobytes(), tuple(shape))


def report(total: Array, key: Array, noise: Array, rule: Array) -> dict[str, Any]:
    """What the server releases of the sum of the sketches. Without DP, `noise` is empty."""
    top, *fields = rule.tolist()
    counts, complete = sketch.peeled(total, key.astype("<u4").tobytes())
    if noise.size:
        release = Release(*fields)
        occupied = np.count_nonzero(total[0, :, 0]) + release.occupied_noise * noise[0]
        complete &= bool(occupied <= release.most_occupied) and len(counts) < len(noise)
        drawn = zip(sorted(counts) if complete else [], noise[1:].tolist(), strict=False)
        noisy = {string: counts[string] + draw for string, draw in drawn}
        counts = {string: round(n) for string, n in noisy.items() if n > release.threshold}
    strings = _ranked(counts)[: int(top)]
    found = np.array([counts[string] for string in strings], np.int64)
    return {"strings": np.array(strings, object), "counts": found, "complete": complete}


def _ranked(counts: Mapping[str, int]) -> list[str]:
    return sorted(counts, key=lambda string: (-counts[string], string))
