"""Real federations: the cost of a secure sum, the time that sites add, and memory at both ends."""

import contextlib
import multiprocessing
import re
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import optax

import fedweave as fw
from benchmarks.measuring import Row, timed
from fedweave.compiler.storage import files
from fedweave.deploy import Coordinator, Identity, Roster, Site
from fedweave.deploy.protocol import messages
from fedweave.deploy.protocol.masks import Terms
from fedweave.deploy.protocol.programs import OfferedProgram
from fedweave.deploy.protocol.secure_server import SecureServer
from fedweave.deploy.protocol.secure_site import SecureSite

FEATURES = 100

_SPAWN = multiprocessing.get_context("spawn")


@contextlib.contextmanager
def parties(count: int) -> Iterator[tuple[Path, Roster]]:
    with tempfile.TemporaryDirectory() as path:
        folder = Path(path)
        Identity.create("hub", folder / "hub")
        roster = Roster.create(folder / "roster.toml", folder / "hub")
        for name in map("site {:03}".format, range(count)):
            Identity.create(name, folder / name)
            roster.add(folder / name)
        yield folder, roster


def secure(count: int = 100, length: int = 1_000_000) -> Iterator[Row]:
    """Sites drop out just before they send their values, which costs the most to recover from."""
    aggregator = fw.aggregators.secure(1.0, bits=24, max_weight=1)

    @fw.federated_computation(f"{{float32[{length}]}}@CLIENTS")
    def mean(updates):
        state = aggregator.initialize(updates.type_signature.member)
        return aggregator.aggregate(state, updates, fw.federated_value(1.0, fw.CLIENTS))[1]

    program = OfferedProgram(b"".join(files.seal(mean).pieces), files.supplier(mean))
    rng = np.random.default_rng(0)
    [cut], held, vectors = program.cuts, dict(program.constants), {}
    rings = cut.rings(held, count)
    with parties(count) as (folder, roster):
        certificates = roster.sites
        signers = {name: Identity(folder / name)._sign for name in certificates}
    for name in signers:
        held[program.inputs[0]] = update = rng.uniform(-1, 1, length).astype(np.float32)
        program.executable.advance(program.executable.plan.phases[0].client, held)
        vectors[name] = rings.packed([held[var] for var in cut.masked])
    dropping = [*signers][::10]
    expected = [sum(v[ring] for n, v in vectors.items() if n not in dropping) for ring in (0, 1)]

    start, uploaded = time.perf_counter(), Counter()
    terms = Terms(b"", [*signers], count // 2 + 1, rings.vectors, certificates)
    machines = {name: SecureSite(terms, name, signers[name], vectors.pop(name)) for name in signers}
    server, requests = SecureServer(terms), dict.fromkeys(signers)
    while requests:
        for name, request in requests.items():
            if name in dropping and isinstance(request, messages.Shares):
                continue
            site = machines[name]
            answer, size = _carried(site.answer(_carried(request)[0]) if request else site.keys)
            server.accept(name, answer)
            uploaded[name] += size
        requests = server.advance()
    seconds = time.perf_counter() - start

    assert all(map(np.array_equal, server.totals, expected)), "The sum is wrong."
    detail = f"{len(server.counted)} counted, of {length:,} values each"
    yield Row(f"a secure round of {count} sites", seconds, 60, "s", detail)
    yield Row("upload over the float32 update", max(uploaded.values()) / update.nbytes, 1.3, "x")
    yield Row("error, in 16-bit steps", float(abs(mean([update]) - update).max()) * 2**15, 0.5)


def _carried(body: messages.Body) -> tuple[messages.Body, int]:
    """What arrives, and the bytes that it took."""
    chunks = [*messages.chunks(messages.encode(messages.Message("0" * 34, body)))]
    [message] = messages.received(chunks, lambda: 1 << 30)
    return message.body, sum(map(len, chunks))


def sites(rounds: int = 200, megabytes: int = 20) -> Iterator[Row]:
    with _federation(4, 10) as (coordinator, process, cohort, _):
        simulated, state, added = _rows(cohort.client_ids).batches(10), process.initialize(), []
        for _ in range(110):
            local, _ = timed(process.next, state, simulated)
            with fw.using(coordinator):
                real, (state, _) = timed(process.next, state, cohort)
            added.append(real - local)
    yield Row("added by a plain round of four sites", np.median(added[10:]) * 1e3, 50, "ms")

    with _federation(2, megabytes * 250_000 // FEATURES) as (coordinator, process, cohort, pids):
        state, sizes = process.initialize(), []
        for _ in range(rounds):
            with fw.using(coordinator):
                _, (state, _) = timed(process.next, state, cohort)
            sizes.append([*map(resident, ["self", *pids])])
    _, early, _, late = (np.median(part, 0) for part in np.array_split(sizes, 4))
    for who, before, after in zip(["coordinator", "site 1", "site 2"], early, late, strict=True):
        detail = f"from {before:.0f} MB, over {rounds} rounds of a {megabytes} MB model"
        yield Row(f"growth of memory, {who}", after - before, 100, "MB", detail)


def fifty(count: int = 50, megabytes: int = 20, rounds: int = 5) -> Iterator[Row]:
    """Each site has its own connection, and they all upload at once."""
    outputs = megabytes * 250_000 // FEATURES
    with _federation(count, outputs, processes=1) as (coordinator, process, cohort, _):
        state, start = process.initialize(), time.perf_counter()
        with fw.using(coordinator):
            for _ in range(rounds):
                _, (state, _) = timed(process.next, state, cohort)
        seconds = (time.perf_counter() - start) / rounds
        assert len(coordinator.counted) == count, "A site dropped out."
    detail = f"{count} sites, a {megabytes} MB model, {seconds:.1f} s a round"
    yield Row("peak memory of the coordinator", resident("self", "VmHWM"), 1500, "MB", detail)


def _rows(names: list[str]) -> fw.data.ClientData:
    x = np.random.default_rng(0).normal(size=(20, FEATURES)).astype(np.float32)
    return fw.data.ClientData.from_arrays({"x": np.tile(x, (len(names), 1))}, np.repeat(names, 20))


def _join(address: str, folder: Path, names: list[str]) -> None:
    """The sites of one process have the same rows, so the first computes for all of them."""
    turn, answers = threading.Lock(), dict[str, messages.Message]()

    class Twin(Site):
        def _answer(self, request: messages.Message) -> messages.Message:
            with turn:
                if isinstance(request.body, messages.Offer):
                    return super()._answer(request)
                if request.ticket not in answers:
                    answers.clear()
                    answers[request.ticket] = super()._answer(request)
                return answers[request.ticket]

    def run(name: str) -> None:
        who = folder / name, folder / "roster.toml", _rows([name]), folder / name / "out"
        kind = Twin if len(names) > 1 else Site
        kind(address, *who, approve=lambda review: True).run(patience=10)

    for thread in (threads := [threading.Thread(target=run, args=[name]) for name in names]):
        thread.start()
    for thread in threads:
        thread.join()


@contextlib.contextmanager
def _federation(count: int, outputs: int, processes: int | None = None) -> Iterator[tuple]:
    """FedAvg of a linear model, by default with each site in a process of its own."""
    batch_type, weights = _rows(["any"]).batch_type, np.zeros((FEATURES, outputs), np.float32)

    def loss(weights, rows):
        return ((rows["x"] @ weights - 1) ** 2).mean(1)

    process = fw.learning.fed_avg(fw.learning.Model(weights, loss, batch_type), optax.sgd(0.01))
    with (
        parties(count) as (folder, roster),
        contextlib.ExitStack() as running,
        Coordinator("127.0.0.1:0", folder / "hub", roster) as coordinator,
    ):
        cohort, pids = coordinator.data(batch_type).batches(10), []
        coordinator.offer("benchmark", [process], [cohort], 1000)
        for names in np.array_split([*roster.sites], processes or count):
            site = _SPAWN.Process(target=_join, args=(coordinator.address, folder, names.tolist()))
            site.start()
            running.callback(site.join)
            pids.append(site.pid)
        coordinator.wait(600)
        yield coordinator, process, cohort, pids


def resident(pid: object, field: str = "VmRSS") -> float:
    """In megabytes."""
    [kilobytes] = re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kilobytes) * 1024 / 1e6
