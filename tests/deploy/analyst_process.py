"""An analyst who makes twenty requests, and after a restart goes on with the first unanswered one.

Its arguments are the address and the federation's folder. Its progress is noted in `tries.jsonl`.
"""

import itertools
import json
import sys
from pathlib import Path

import fedweave as fw

SITES = "a", "c", "d"
KINDS = "t_test", "private", "operator", "glm", "private"
REQUESTS = [*itertools.islice(zip(itertools.cycle(KINDS), itertools.cycle([False, True])), 20)]


def answer(number, visits, ages):
    """Each has its own filter or batching, so none can pass for another."""
    kind, is_secure = REQUESTS[number]
    protection, where = fw.analytics.secure() if is_secure else None, f"age > {30 + number}"
    if kind == "t_test":
        return fw.stats.t_test(visits, "dose", "ill", where=where, protection=protection).statistic
    if kind == "glm":
        fit = fw.stats.glm(
            visits, "ill ~ sex + dose", "binomial", where=where, protection=protection
        )
        return fit.params["dose"]
    cohort = ages.batches(1000 + number)
    if kind == "private":
        noise = fw.analytics.dp(1.0, delta=1e-5, unit="row")
        return fw.analytics.count(ages.batch_type, protection=noise)(cohort)["age"]
    count = fw.analytics.count(ages.batch_type, protection=protection)
    if hasattr(ages, "request"):  # Under one name, a restart makes the same request.
        ages.request([(count, cohort)], 10, run=f"request {number}")
    return count(cohort)["age"]


def main(address, folder):
    def note(**fields):
        with open(folder / "tries.jsonl", "a") as file:
            file.write(json.dumps(fields) + "\n")

    tries = map(json.loads, (folder / "tries.jsonl").read_text().splitlines())
    number = sum("answer" in each for each in tries)
    who = folder / "hub", folder / "roster.toml"
    with fw.deploy.Coordinator(address, *who, tell=print) as hub:
        visits, ages = (hub.dataset("visits", columns).select(SITES) for columns in (None, ["age"]))
        while number < len(REQUESTS):
            note(began=number)
            try:
                note(answer=float(answer(number, visits, ages)))
                number += 1
            except fw.FedweaveError as error:
                if "spent its privacy budget" not in error.message:
                    raise  # Noise is never drawn twice, so only a private request may fail.


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
