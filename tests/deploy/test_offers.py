"""A pretrained model's frozen weights reach a site once."""

import numpy as np
import optax
import pytest

import fedweave as fw
from fedweave.deploy.coordinator import hub
from fedweave.deploy.protocol import messages, offers
from fedweave.deploy.protocol.manifest import Manifest
from tests.deploy.federations import NUMBERS, federation, until

TABLE = np.random.default_rng(0).normal(size=100_000).astype("float32")


@pytest.fixture
def offered(monkeypatch):
    """The size of each offer that is sent."""
    sizes, chunks = [], messages.chunks

    def noted(*pieces):
        data = b"".join(pieces)
        if isinstance(messages.decode(data).body, messages.Offer | messages.PiecedOffer):
            sizes.append(len(data))
        return chunks(*pieces)

    monkeypatch.setattr(messages, "chunks", noted)
    return sizes


@pytest.mark.parametrize("header", [offers.HOLDS, "unknown"], ids=["now", "the first release"])
def test_two_programs_share_them_and_a_reconnection_needs_neither(
    tmp_path, offered, monkeypatch, header
):
    def loss(params, batch):
        return (params["table"][batch["n"]] * params["w"] - batch["x"]) ** 2

    monkeypatch.setattr(hub, "HOLDS", header)  # Without it, a site is as the first release's.
    model = fw.learning.Model({"table": TABLE, "w": 0.0}, loss, NUMBERS.batch_type, frozen="table")
    process, evaluate = fw.learning.fed_avg(model, optax.sgd(0.1)), fw.learning.evaluation(model)
    with federation(tmp_path, ["a", "b"]) as real:
        real.begin(process, evaluate)
        real.sites["a"]._connection.close()
        until(lambda: len(offered) == 3)
        real.ready()
        found = real.call(process.next, process.initialize(), real.cohort)[1]
    expected = process.next(process.initialize(), NUMBERS.select(["a", "b"]).batches(2))[1]
    assert found == pytest.approx(expected)
    copies = [size // TABLE.nbytes for size in offered]
    assert copies == ([1, 1, 0] if header == offers.HOLDS else [2, 2, 2])


@pytest.mark.parametrize(
    ("files", "message"), [([[1]], "a piece that the offer lacks"), ([[0] * 9], "past the limit")]
)
def test_pieces_that_make_no_files_within_the_limit_are_refused(files, message):
    offer = messages.PiecedOffer(Manifest("run", ["hash"], {}, 1), [bytes(100)], files)
    with pytest.raises(messages.Violation, match=message):
        offers.assembled(offer, 800)
