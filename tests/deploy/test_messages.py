"""The wire's reader, and the formats that later releases must still read."""

import contextlib
import random
import shutil
import typing
from pathlib import Path

import msgspec
import pytest

import fedweave as fw
from fedweave.deploy.protocol import messages as m
from fedweave.deploy.protocol.manifest import AllowedBatching, Manifest, Source
from fedweave.deploy.protocol.programs import BLUEPRINT
from fedweave.deploy.protocol.proposals import AnalysisScope, Proposal
from fedweave.deploy.site.audit import AUDIT
from fedweave.deploy.site.folder import SiteFolder
from fedweave.frames.fields import Codes, FollowUp, Matrix, Spellings
from fedweave.frames.frame import Census, Frame, RowSelection
from fedweave.stats.glm import GlmSums
from fedweave.stats.pooling.blueprints import Blueprint

GOLDEN = Path(__file__).parent / "golden_site_v1"
CALL, KEY = "0123456789abcdef" * 2, bytes(range(32))

TYPES = [*map(fw.to_type, ["float32[2]", "bool", "str[?]", "<int32[?],uint64>*"])]
LEAVES = [[1.5, -2.0], True, ["é", ""], [[[1, 2], 2**63], [[], 0]]]
VALUES = m.packed(TYPES, LEAVES)

BATCHING, KEYS = AllowedBatching(10, 1, None, False), m.Keys(KEY, KEY[::-1], KEY, b"signed")
INPUTS = m.Rows("data", BATCHING, 2**64 - 1), m.Kept(CALL, 1), m.Given(m.Values([], []))
WORK = m.Work(CALL, "hash", 0, ["a", "b"], 2, VALUES, INPUTS, (CALL,), KEY)
SOURCES = {"data": Source("<x=float32[?]>", ["a", "b"], [BATCHING])}
MESSAGES = [
    m.Message(f"{CALL}.{number}", body)
    for number, body in enumerate(
        [
            m.Hello(1, "a", "join"),
            m.Status("run", "waiting for sites", 3, {"a": "ready"}, ["why"]),
            m.Offer(Manifest("run", ["hash"], SOURCES, 5), [b"program"]),
            m.Ready(),
            m.Refused("why"),
            WORK,
            m.Upload(VALUES),
            KEYS,
            m.AllKeys({"a": KEYS}),
            m.Shares({"b": b"sealed"}),
            m.Masked([bytes(4), bytes(8)]),
            m.Survivors(["a"]),
            m.Consent(b"signed"),
            m.Unmask(["a"], ["b"], {"a": b"signed"}),
            m.Revealed({"a": KEY}),
            m.Finish(b"model", None),
        ]
    )
]

PIECED = m.Message(
    "hash", m.PiecedOffer(Manifest("run", ["hash"], SOURCES, 5), [b"pro", b"gram"], [[0, 1]])
)

CHOSEN = RowSelection({"age": "number", "sex": "text"}, "age > 18", ("sex",))
CENSUS, SEX = Census(CHOSEN, ("sex",), ("age < 0",)), Codes("sex", ("f", "m"))
FIELDS = {
    "x": Matrix(("age", SEX), ((), ((0, None), (1, 1)))),
    "labels0": Spellings("sex"),
    "follow_up": FollowUp("age", "True", None, (1.5,)),
}
DERIVED = {
    name: Source("<x=float64[?,2]>", ["a"], [BATCHING], table)
    for name, table in [("census", CENSUS), ("frame", Frame(CHOSEN, FIELDS))]
}
STANDING = [
    m.Message("ticket", body)
    for body in [
        m.Inquiry(),
        m.Catalogue({"visits": {"age": "number", "sex": "category", "seen": "date"}}),
        m.Pending("0123456789ab"),
        m.Ready(("age",)),
        m.Status("run", "calling", 3, {}, [], 2, {"a": m.Contact("0.2.0", "2027-01-02", "0123")}),
        m.PiecedOffer(
            Manifest("run", ["hash"], DERIVED, 5, data="visits", proposal="hash"),
            [BLUEPRINT + msgspec.json.encode(Blueprint(GlmSums(2), "<x=float64[?,2]>", True))],
            [[0]],
            proposal=Proposal("why", (AnalysisScope("visits", "glm", "what", CENSUS, True),)),
        ),
    ]
]


def read(chunks, limit=1 << 30):
    return [*m.received(chunks, lambda: limit)]


def plain(leaf):
    return [*map(plain, leaf)] if isinstance(leaf, list) else leaf.tolist()


def of_size(size):
    overhead = len(m.encode(m.Message("", m.Consent(bytes(1 << 16))))) - (1 << 16)
    return m.Message("", m.Consent(random.Random(0).randbytes(size - overhead)))


@pytest.mark.parametrize(("beyond", "count"), [(-1, 1), (0, 1), (1, 2), (m.CHUNK_BYTES + 1, 3)])
def test_a_message_travels_in_chunks(beyond, count):
    message = of_size(m.CHUNK_BYTES + beyond)
    chunks = [*m.chunks(m.encode(message))]
    assert len(chunks) == count and max(map(len, chunks)) <= m.CHUNK_BYTES + 8
    assert read(chunks * 2) == [message] * 2
    assert read(chunks[:-1]) == []


def test_a_message_past_the_limit_is_refused_at_its_first_chunk():
    chunks = m.chunks(m.encode(of_size(3 * m.CHUNK_BYTES)))
    with pytest.raises(m.Violation, match="3,145,728 bytes is past the limit of 3,145,727"):
        read(chunks, 3 * m.CHUNK_BYTES - 1)
    assert len([*chunks]) == 2


def test_chunks_must_add_up():
    first, last = m.chunks(m.encode(of_size(m.CHUNK_BYTES + 9)))
    understated = (1).to_bytes(8, "little") + m.encode(MESSAGES[0])
    for chunks in [first, last + b"!"], [first, b"", last], [first[:-1], last], [understated]:
        with pytest.raises(m.Violation, match="do not add up"):
            read(chunks)
    with pytest.raises(m.Violation, match="does not begin with its size"):
        read([b"short"])


def test_deep_nesting_is_refused():
    data = m.encode(m.Message("", m.Upload(m.Values(["HERE"], []))))
    level = b"\x82\xa2is\xa8sequence\xa8elements\x91\x91"
    with pytest.raises(m.Violation, match="recursion"):
        m.decode(data.replace(b"\xa4HERE", level * 100_000))


ODD = [
    *(None, True, -1, 0, 1, 3, 2**31, 2**62 - 1, 2**64 - 1, 0.5, b"", b"\x02", b"\xff" * 8, b"[1]"),
    *("", "str", "bool", "object", "O", "V8", "a,b", "(2,)i4", "bfloat16", "int4", "\0", "bool[2]"),
    *("tensor", "sequence", "Work", [], {}, [[]], [0] * 70, [1] * 70, [2**61, 0], [2**61] * 3),
]  # fmt: skip


def mutated(rng, tree):
    """With one part replaced, dropped or repeated."""
    if not (isinstance(tree, dict | list) and tree) or rng.random() < 0.05:
        return rng.choice(ODD)
    tree = tree.copy()
    key, chance = rng.choice([*tree] if isinstance(tree, dict) else range(len(tree))), rng.random()
    if chance < 0.05:
        del tree[key]
    elif chance < 0.1 and isinstance(tree, list):
        tree.append(tree[key])
    else:
        tree[key] = mutated(rng, tree[key])
    return tree


def damaged(rng, message):
    data = m.encode(message)
    if rng.random() < 0.7:
        return msgspec.msgpack.encode(mutated(rng, msgspec.msgpack.decode(data)))
    start = rng.randrange(len(data))
    return data[:start] + rng.randbytes(rng.randrange(3)) + data[start + rng.randrange(3) :]


def test_the_reader_raises_nothing_but_violations():
    rng, accepted = random.Random(0), 0
    for _ in range(10_000):
        with contextlib.suppress(m.Violation):
            [message] = read(m.chunks(damaged(rng, rng.choice(MESSAGES + STANDING))))
            assert m.decode(m.encode(message)) == message
            accepted += 1
    assert 100 < accepted < 5000


def test_values_have_their_types_or_are_violations():
    rng, accepted = random.Random(0), 0
    for _ in range(10_000):
        with contextlib.suppress(m.Violation):
            values = m.decode(damaged(rng, m.Message("", m.Upload(VALUES)))).body.plain
            pair, flag, text, elements = m.unpacked(TYPES, values)
            assert (pair.dtype, pair.shape, flag.dtype, flag.shape) == ("float32", (2,), bool, ())
            assert text.ndim == 1 and all(isinstance(each, str) for each in text)
            for many, one in elements:
                assert (many.dtype, many.ndim, one.dtype, one.ndim) == ("int32", 1, "uint64", 0)
            accepted += 1
    assert 100 < accepted < 5000


def test_protocol_1_is_read_and_written_as_it_was():
    chunks = [*map(bytes.fromhex, (GOLDEN / "messages.hex").read_text().split())]
    assert read(chunks) == MESSAGES
    assert [chunk for message in MESSAGES for chunk in m.chunks(m.encode(message))] == chunks
    kinds = {type(message.body) for message in [*MESSAGES, *STANDING, PIECED]}
    assert kinds == {*typing.get_args(m.Body)}
    assert plain(m.unpacked(TYPES, read(chunks)[6].body.plain)) == LEAVES


def test_an_offer_in_pieces_is_read_and_written_as_it_was():
    chunks = [bytes.fromhex((GOLDEN / "pieced_offer.hex").read_text())]
    assert read(chunks) == [PIECED]
    assert [*m.chunks(m.encode(PIECED))] == chunks


def test_a_standing_sites_messages_are_read_and_written_as_they_were():
    chunks = [*map(bytes.fromhex, (GOLDEN / "standing.hex").read_text().split())]
    assert read(chunks) == STANDING
    assert [chunk for message in STANDING for chunk in m.chunks(m.encode(message))] == chunks


def test_requests_share_one_copy_of_what_they_all_carry():
    encoder, large = m.SharingEncoder(), m.Values([], [random.Random(0).randbytes(3 << 20)])
    works = [msgspec.structs.replace(WORK, broadcast=large, keep=keep) for keep in [(), (CALL,)]]
    requests = [m.Message("", body) for body in [*works, m.Finish(b"model", works[0])]]
    for message in *requests, *MESSAGES, PIECED:
        assert [*m.chunks(*encoder.pieces(message))] == [*m.chunks(m.encode(message))]
    first, *others = (max(encoder.pieces(message), key=len) for message in requests)
    assert all(other is first for other in others)


@pytest.fixture
def folder(tmp_path):
    return SiteFolder(shutil.copytree(GOLDEN, tmp_path / "site"))


def test_a_sites_folder_of_version_1_is_read(folder):
    with folder.opened():
        memory = folder.log.memory
        assert (memory.approvals, memory.calls) == ({"manifest": {""}}, {CALL})
        assert memory.counts == {"run": {"hash": 1}}
        kept = [
            m.unpacked([t], folder.kept("run", m.Kept(CALL, k)))[0] for k, t in enumerate(TYPES)
        ]
    assert plain(kept) == LEAVES


def test_a_line_of_the_log_that_a_crash_cut_short_loses_no_other(folder):
    with open(folder.path / AUDIT, "ab") as log:
        log.write(b'{"version":1,"ti')
    with folder.opened():
        folder.log.add("began", run="run", program="hash", call="f" * 32)
    with (again := SiteFolder(folder.path)).opened():
        assert again.log.memory.counts == {"run": {"hash": 2}}


def test_a_later_log_damaged_state_and_a_second_site_are_refused(folder):
    [state] = folder.path.glob("kept/*/*")
    state.write_bytes(state.read_bytes()[:-1] + b"!")
    with folder.opened():
        with pytest.raises(m.Violation, match="has lost its state"):
            folder.kept("run", m.Kept(CALL, 0))
        with (
            pytest.raises(fw.FedweaveError, match="Another site"),
            SiteFolder(folder.path).opened(),
        ):
            pass
    (folder.path / AUDIT).write_text('{"version":2,"time":"","event":"began"}\n')
    with pytest.raises(fw.FedweaveError, match="later release"), folder.opened():
        pass
