"""A coordinator and four sites, as separate processes on this machine, over mutual TLS.

Each command is printed, and is what that party's operator would type.
"""

import argparse
import contextlib
import itertools
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np


def hospitals(folder):
    files = sorted(folder.resolve().glob("processed.*.data"))
    return Path(__file__).resolve().with_name("heart.toml"), {file.stem: file for file in files}


def digits(home):
    """Each site has mostly its own few digits, of those that scikit-learn ships."""
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    owners = (labels // 3 + (np.arange(len(labels)) % 5 == 0)) % 4
    files = {f"site-{k}": home / f"site-{k}.npz" for k in range(4)}
    for k, file in enumerate(files.values()):
        np.savez(file, x=pixels[owners == k], y=labels[owners == k])
    np.savez(home / "sample.npz", x=np.zeros((1, 64)), y=[0])
    (home / "digits.toml").write_text(
        'rounds = 40\ndata = "sample.npz"\naggregator = { name = "secure", bound = 4 }\n'
    )
    return "digits.toml", files


def start(*arguments, **options):
    print("$ fedweave", shlex.join(words := [*map(str, arguments)]), flush=True)
    process = subprocess.Popen([sys.executable, "-m", "fedweave", *words], cwd=home, **options)
    running.enter_context(process)
    running.callback(process.terminate)
    return process


def finish(*processes):
    if any(process.wait() for process in processes):
        sys.exit(f"That failed. Each site's output is in {home}.")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="a folder with heart/ in it; if not, digits are used")
parser.add_argument("--rounds", default=40)
options = parser.parse_args()

home = next(path for k in itertools.count(1) if not (path := Path(f"runs/federation-{k}")).exists())
home.mkdir(parents=True)
home = home.resolve()
experiment, tables = hospitals(options.data / "heart")
if not tables:
    experiment, tables = digits(home)

with contextlib.ExitStack() as running:
    parties = ["coordinator", *tables]
    for name in parties:
        finish(start("identity", "new", name, "--out", name, stdout=subprocess.DEVNULL))
    finish(start("identity", "add", "--coordinator", *parties))

    serve = "serve", experiment, "--identity=coordinator", "--listen=127.0.0.1:0", "--out=run"
    coordinator = start(*serve, "--rounds", options.rounds, "--wait=300", stdout=subprocess.PIPE)
    if not (address := re.search(r"127.0.0.1:\d+", coordinator.stdout.readline().decode())):
        sys.exit("The coordinator did not start.")
    sites = []
    for name, table in tables.items():
        log = running.enter_context(open(home / f"{name}.log", "w"))
        join = "join", address[0], "--identity", name, "--data", table, "--out", name, "--yes"
        sites.append(start(*join, stdout=log, stderr=log))
    for line in coordinator.stdout:
        print(line.decode(), end="", flush=True)
    finish(coordinator, *sites)

for name in tables:
    print(f"At {name}: {(home / name / 'metrics.json').read_text()}", end="")
print(f"The run, and each site's audit log and model, are in {home}.")
