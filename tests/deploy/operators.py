"""What the operators of a small federation do: make keys and files, and type commands."""

import contextlib
import json
import socket
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import tomli_w
from safetensors.numpy import load_file

import fedweave as fw
from fedweave.cli import main
from fedweave.deploy import Identity, Roster

ROOT, GOLDEN = Path(__file__).parents[2], Path(__file__).with_name("golden_v1")
SITES = "north", "south"
TABLE = {"target": "sick", "schema": {"age": "number", "ward": "category", "sick": "category"}}
DECLARED = {
    "target": "sick",
    "ranges": {"age": [0, 100]},
    "schema": {
        "age": "number",
        "ward": {"kind": "category", "labels": ["east", "west"]},
        "sick": {"kind": "category", "labels": ["no", "yes"]},
    },
}
LONG = 120  # seconds, after which a test has hung


def found_federation(folder, sites=SITES):
    """Each party's key is in a folder of its name, and each site's rows are in `tables`."""
    for name in "hub", *sites:
        Identity.create(name, folder / name)
    roster = Roster.create(folder / "roster.toml", folder / "hub")
    for name in sites:
        roster.add(folder / name)
        write_table(folder, name)


def write_table(folder, name):
    """With gaps in the numbers, the text and the target, and a label that no other site has."""
    rng, lines = np.random.default_rng([*name.encode()]), ["age,ward,sick"]
    for k in range(40 + name.count("n") * 17):
        age, ward = rng.integers(20, 90), rng.choice(["east", "west", f"{name} wing", ""])
        sick = "yes" if age + 20 * (ward == "east") + rng.normal(0, 5) > 60 else "no"
        lines.append(f"{'' if k % 9 == 4 else age},{ward},{'' if k == 7 else sick}")
    (folder / "tables").mkdir(exist_ok=True)
    (folder / f"tables/{name}.csv").write_text("\n".join(lines) + "\n")


def write_experiment(**tables):
    Path("e.toml").write_text(tomli_w.dumps({"rounds": 3, "data": TABLE} | tables))
    return "e.toml"


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def serve(address, *more):
    return "serve", "--listen", address, "--identity=hub", "--wait=60", "--deadline=60", *more


def join(address, name, *more):
    own = "--identity", name, "--data", f"tables/{name}.csv", "--out", f"at-{name}"
    return "join", address, *own, "--patience=60", *more


def command(*words):
    """Its exit status."""
    try:
        main([*map(str, words)])
    except SystemExit as ending:
        return ending.code


def in_thread(*words):
    """A future of its exit status."""
    future = Future()

    def run():
        try:
            future.set_result(command(*words))
        except BaseException as error:
            traceback.print_exc()  # The test may fail before it looks at the future.
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def statuses(futures):
    return [future.result(LONG) for future in futures]


@contextlib.contextmanager
def python(*words, **options):
    with subprocess.Popen([sys.executable, *map(str, words)], **options) as process:
        try:
            yield process
        finally:
            process.kill()


def until(condition):
    deadline = time.monotonic() + LONG
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def lines_of(path):
    """Those that are whole, so far."""
    text = Path(path).read_text() if Path(path).exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def logged(folder, event):
    return [entry for entry in lines_of(Path(folder, "audit.jsonl")) if entry["event"] == event]


def assert_simulation_agrees(run, rounds):
    """`fedweave train`, on the folder of all the sites' tables."""
    local = "--set=data.path=tables", "--set=training.baselines=false"
    assert command("train", "e.toml", *local, "--rounds", rounds, "--out=simulated") == 0
    real, simulated = (load_file(f"{folder}/model.safetensors") for folder in (run, "simulated"))
    assert real.keys() == simulated.keys()
    for name, expected in simulated.items():
        assert expected.any()
        np.testing.assert_allclose(real[name], expected, atol=2e-5)
    real, simulated = (lines_of(f"{folder}/metrics.jsonl") for folder in (run, "simulated"))
    for key in "round", "num_examples", "loss", "test_loss":
        ours, theirs = ([row[key] for row in rows if key in row] for rows in (real, simulated))
        assert theirs
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


def readings():
    """Rows for the sites that are started from Python."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(37, 2)) + np.repeat([[0], [1]], [14, 23], 0)
    columns = {"x": x, "y": x @ [2, -1] + rng.normal(size=37)}
    return fw.data.ClientData.from_arrays(columns, np.repeat(SITES, [14, 23]))
