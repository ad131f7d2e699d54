"""Four standing sites answer a study, and then train a private model, with no restart.

Each party is a process of its own on this machine, over mutual TLS. Each command is printed, and is
what that party's operator would type.
"""

import argparse
import contextlib
import itertools
import json
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd

EXAMPLES = Path(__file__).resolve().parents[1]
COLUMNS = [
    "age", "sex", "cp", "trestbps", "chol", "fbs", "restecg",
    "thalach", "exang", "oldpeak", "slope", "ca", "thal", "num",
]  # fmt: skip
SITE = """\
version = 1
coordinator = "{address}"
identity = "{name}"
out = "at-{name}"

[data.heart]
path = "{name}.csv"
{harmonising}

[policy]
approve = ["standard", "private"]
epsilon = 2
delta = 1e-5
"""
# For each hospital, how its export differs from the agreed table, and what its site file says.
HOSPITALS = {
    "cleveland": (
        lambda rows: rows.assign(record=[f"C-{k:04}" for k in range(len(rows))]),
        'hide = ["record"]',
    ),
    "hungarian": (
        lambda rows: rows.assign(chol=rows.chol / 38.67).rename(columns={"age": "kor"}),
        'rename = { kor = "age" }\nscale = { chol = 38.67 }  # from mmol/L to mg/dL',
    ),
    "switzerland": (
        lambda rows: rows.drop(columns="sex").assign(Geschlecht=rows.sex.map({0: "W", 1: "M"})),
        'rename = { Geschlecht = "sex" }\nrecode = { sex = { W = 0, M = 1 }, chol = { 0 = "" } }',
    ),
    "va": (
        lambda rows: rows,
        'recode = { chol = { 0 = "" }, trestbps = { 0 = "" } }  # 0 was not measured',
    ),
}


def patients(file):
    """The hospital's own records, or if they are absent, made-up ones with the same columns."""
    if file.exists():
        return pd.read_csv(file, names=COLUMNS, na_values="?")
    print(f"There is no {file}, so that hospital's patients are made up.")
    rng = np.random.default_rng([*file.name.encode()])
    ranges = [(30, 78), (0, 2), (1, 5), (100, 180), (150, 350), (0, 2), (0, 3), (80, 200), (0, 2)]
    ranges += [(0, 4), (1, 4), (0, 4), (3, 8), (0, 1)]
    rows = pd.DataFrame(rng.integers(*np.transpose(ranges), (200, len(COLUMNS))), columns=COLUMNS)
    risk = rows.age / 20 + rows.exang + rows.oldpeak + rng.logistic(size=len(rows))
    return rows.assign(num=(risk > risk.median()).astype(int))


def start(*arguments, **options):
    print("$ fedweave", shlex.join(words := [*map(str, arguments)]), flush=True)
    process = subprocess.Popen([sys.executable, "-m", "fedweave", *words], cwd=home, **options)
    running.enter_context(process)
    running.callback(process.terminate)
    return process


def run(*arguments, **options):
    if start(*arguments, **options).wait():
        sys.exit(f"That failed. Each site's output is in {home}.")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="a folder with heart/ in it; if not, rows are made up")
parser.add_argument("--rounds", default=40)
options = parser.parse_args()

home = next(path for k in itertools.count(1) if not (path := Path(f"runs/federation-{k}")).exists())
home.mkdir(parents=True)
home = home.resolve()
with socket.create_server(("127.0.0.1", 0)) as probe:
    address = f"127.0.0.1:{probe.getsockname()[1]}"

with contextlib.ExitStack() as running:
    for name in "coordinator", *HOSPITALS:
        run("identity", "new", name, "--out", name, stdout=subprocess.DEVNULL)
    run("identity", "add", "--coordinator", "coordinator", *HOSPITALS)

    for name, (exported, harmonising) in HOSPITALS.items():
        rows = patients(options.data / f"heart/processed.{name}.data")
        exported(rows).to_csv(home / f"{name}.csv", index=False)
        text = SITE.format(address=address, name=name, harmonising=harmonising)
        (home / f"{name}.toml").write_text(text)
        log = running.enter_context(open(home / f"{name}.log", "w"))
        start("site", "run", f"{name}.toml", stdout=log, stderr=log)

    hub = f"--listen={address}", "--identity=coordinator", "--set=data.name=heart", "--wait=300"
    run("study", EXAMPLES / "study/heart.toml", *hub, "--out=study")
    model = EXAMPLES / "federation/heart_private.toml"
    run("serve", model, *hub, "--rounds", options.rounds, "--out=run")

for name in HOSPITALS:
    [scores] = (home / f"at-{name}").glob("runs/*/metrics.json")
    found = json.loads(scores.read_text())
    print(f"At {name}: accuracy {found['accuracy']:.3f}, AUC {found.get('auc')}")
print(f"The study, the run, and each site's file, audit log and model are in {home}.")
