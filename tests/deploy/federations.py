"""A coordinator and its sites in threads, over real gRPC and TLS on loopback."""

import collections
import contextlib
import json
import threading
import time

import numpy as np

import fedweave as fw
from fedweave.deploy import Coordinator, Identity, Policy, Roster, Site, transport
from fedweave.deploy.coordinator.hub import READY
from fedweave.deploy.protocol.messages import Offer

PATIENCE = 60  # seconds, for what takes milliseconds unless it is broken
NAMES = ["a", "b", "c", "d"]

# Site number k has k + 2 rows, and its total is a digit of its own in any sum.
_OWNERS = np.repeat(np.arange(4), np.arange(4) + 2)
COLUMNS = {"n": (10**_OWNERS).astype("int32"), "x": np.linspace(-1, 2, 14, dtype="float32")}
NUMBERS = fw.data.ClientData.from_arrays(COLUMNS, OWNERS := np.array(NAMES)[_OWNERS])
COHORT = fw.at_clients(fw.SequenceType(NUMBERS.batch_type))


def total_of(names):
    return sum(int(NUMBERS[name]["n"].sum()) for name in names)


@fw.federated_computation(fw.SequenceType(NUMBERS.batch_type))
def own_total(batches):
    return fw.sequence_reduce(batches, 0, lambda total, batch: total + batch["n"].sum())


@fw.federated_computation(COHORT)
def plain_total(cohort):
    return fw.federated_sum(fw.federated_map(own_total, cohort))


@fw.federated_computation(COHORT, "int32")
def secure_total(cohort, bound):
    return fw.federated_secure_sum(fw.federated_map(own_total, cohort), bound)


@fw.federated_computation(COHORT)
def shares(cohort):
    """Two phases. The second result is 1 only if both counted the same sites."""
    own = fw.federated_map(own_total, cohort)
    total = fw.federated_sum(own)
    parts = fw.federated_map(lambda x, all_: x / all_, (own, fw.federated_broadcast(total)))
    return total, fw.federated_sum(parts)


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
    return found


def parties(folder, names):
    """Identities by name, with the coordinator's as "hub", and the path of their roster."""
    identities = {name: Identity.create(name, folder / name) for name in ["hub", *names]}
    roster = Roster.create(folder / "roster.toml", folder / "hub")
    for name in names:
        roster.add(folder / name)
    return identities, roster.path


class Rigged(Site):
    """`trick(request, answer)`, if there is one, stands in for `answer(request)`."""

    trick = None

    def _answer(self, request):
        if self.trick is None or isinstance(request.body, Offer):
            return super()._answer(request)
        return self.trick(request, super()._answer)

    def drop(self, stop=False):
        """For a trick: cuts the connection, for good if `stop`."""
        if stop:
            self.stop()
        raise transport.Disconnected("The test cut it.")


class Federation:
    """`logs` has the lines that each party logged, and `errors` what each site raised."""

    def __init__(self, folder, names=NAMES, data=NUMBERS, **options):
        self.folder, self.names, self.local, self.options = folder, names, data, options
        self.identities, self.roster = parties(folder, names)
        self.logs, self.errors = collections.defaultdict(list), {}
        self.sites, self._threads = {}, {}
        self.coordinator = self.listening("127.0.0.1:0")
        self.data = self.coordinator.data(data.batch_type)
        self.cohort = self.data.batches(2)

    def listening(self, address):
        options = {"deadline": PATIENCE, "tell": self.logs["hub"].append} | self.options
        return Coordinator(address, self.identities["hub"], self.roster, **options)

    def offer(self, *programs, rounds=1000):
        self.coordinator.offer("run", programs, [self.cohort], rounds)

    def start(self, *names, **options):
        """New sites, as after a restart of their processes."""
        for name in names or self.names:
            own = {"approve": lambda review: True, "policy": Policy(collect=True)} | options
            own |= {"tell": self.logs[name].append, "idle": self.options.get("idle", 60)}
            who = self.identities[name], self.roster, self.local.select([name]), self.out(name)
            self.sites[name] = Rigged(self.coordinator.address, *who, **own)
            self._run(name)

    def begin(self, *programs, **options):
        self.offer(*programs)
        self.start(**options)
        self.ready()

    def ready(self):
        until(lambda: {*self.states().values()} == {READY} or self.errors)
        assert not self.errors, self.errors

    def states(self):
        return self.coordinator._hub.states(self.names)

    def refused(self):
        return "\n".join(self.coordinator._hub.status().refused)

    def stop(self, name):
        self.sites[name].stop()
        self.ended(name)
        until(lambda: self.states()[name] != READY)

    def ended(self, name):
        self._threads[name].join(PATIENCE)
        assert not self._threads[name].is_alive()
        return self.errors.pop(name, None)

    def restore(self):
        """Brings back the sites that stopped, without the cost of loading their programs again."""
        for name, site in self.sites.items():
            site.trick = None
            if site._stopped.is_set():
                self.stop(name)
                site._stopped.clear()
                site._call = site._last = None
                self._run(name)
        self.ready()
        for lines in self.logs.values():
            lines.clear()
        self.coordinator._hub._refused.clear()
        self.coordinator._reported.clear()

    def call(self, computation, *arguments, seed=None):
        with fw.using(self.coordinator, seed=seed):
            return computation(*arguments)

    def out(self, name):
        return self.folder / name / "out"

    def audit(self, name):
        return [*map(json.loads, (self.out(name) / "audit.jsonl").read_bytes().splitlines())]

    def _run(self, name):
        def run():
            try:
                self.sites[name].run(PATIENCE)
            except Exception as error:
                self.errors[name] = error

        self._threads[name] = threading.Thread(target=run, daemon=True)
        self._threads[name].start()

    def close(self):
        for site in self.sites.values():
            site.stop()
        self.coordinator.close()
        errors = [*map(self.ended, self.sites)]
        assert not any(errors), errors


def federation(folder, *args, **options):
    return contextlib.closing(Federation(folder, *args, **options))
