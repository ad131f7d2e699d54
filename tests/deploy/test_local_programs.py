"""A program that a site runs only to score the final model, for itself."""

import json

import msgspec
import pytest

import fedweave as fw
from fedweave.deploy import Policy
from fedweave.deploy.protocol.manifest import Manifest
from tests.deploy.federations import COHORT, federation, own_total, secure_total, total_of
from tests.deploy.operators import GOLDEN


@fw.federated_computation(COHORT)
def scores(cohort):
    return {"total": fw.federated_sum(fw.federated_map(own_total, cohort))}


def test_it_scores_at_the_site_and_cannot_be_called(tmp_path):
    reviews = []
    with federation(tmp_path, ["a", "b"]) as real:
        real.coordinator._offer("run", [secure_total], [real.cohort], 5, None, local=[scores])
        real.start(policy=Policy(plain=False), approve=lambda review: not reviews.append(review))
        real.ready()
        with pytest.raises(fw.FedweaveError, match="approved only to score"):
            real.call(scores, real.cohort)
        real.coordinator._finish(b"model", scores, real.cohort)
        assert json.loads((real.out("b") / "metrics.json").read_text()) == {"total": total_of("b")}
    assert "Nothing leaves" in str(reviews[0]) and "in the clear" not in str(reviews[0])


def test_a_manifest_without_one_is_spelled_as_in_the_first_release():
    text = (GOLDEN / "manifest.json").read_bytes()
    assert msgspec.json.encode(msgspec.json.decode(text, type=Manifest)) == text
    bare = b'{"run":"r","programs":[],"sources":{},"rounds":1,"table":null,"version":1}'
    assert msgspec.json.encode(Manifest("r", [], {}, 1)) == bare
