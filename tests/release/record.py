"""Records a release, once: `python -m tests.release.record API.md FOLDER`, with it installed.

API.md is the release's own list of its classes' members. FOLDER must hold `files/`, the inputs of
the runs. What is recorded is never written again.
"""

import contextlib
import dataclasses
import importlib
import inspect
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

from tests.release import interface, runs

MODULES = [
    "fedweave",
    "fedweave.executor",
    "fedweave.experiment.report",
    "fedweave.experiment.task",
]
# The demo's run folders name these in their config.toml.
STORED = [f"fedweave.cli.digits.{name}" for name in ("images", "network", "uneven")]


def exported(module):
    for name in module.__all__:
        thing = getattr(module, name)
        yield f"{module.__name__}.{name}", thing
        if inspect.ismodule(thing):
            yield from exported(thing)


def documented(page):
    """The names that the page lists with no parameters, and the members that it lists."""
    bare, members = {"fedweave.executor.Handle"}, []
    for line in page.splitlines():
        if found := re.match(r"## `fw(.*)`", line):
            module = "fedweave" + found[1]
        elif found := re.match(r"- `(\w+)(.)", line):
            owner = f"{module}.{found[1]}"
            bare |= {owner} if found[2] == "`" else set()
        elif line.startswith("  - "):
            members += [owner + member for member in re.findall(r"`(\.\w+)", line)]
    return bare, members


def record_interface(page, out):
    things = dict(pair for name in MODULES for pair in exported(importlib.import_module(name)))
    bare, members = documented(page.read_text("utf-8"))
    for name, thing in things.items():
        if inspect.isclass(thing) and dataclasses.is_dataclass(thing):
            members += [f"{name}.{f.name}" for f in dataclasses.fields(thing) if f.name[0] != "_"]
    names = sorted({*things, *members, *STORED})
    found = interface.current(names) | dict.fromkeys(bare)  # Users never construct these.
    assert found.keys() >= {*names}
    lines = [f"{json.dumps(name)}: {json.dumps(found[name])}" for name in sorted(found)]
    with out.open("x") as file:
        file.write("{\n" + ",\n".join(lines) + "\n}\n")


def record_runs(out):
    with tempfile.TemporaryDirectory() as here, contextlib.chdir(here):
        shutil.copytree(out / "files", here, dirs_exist_ok=True)
        for name in runs.NAMES:
            runs.train(name, name, runs.STOPPED)
            runs.train(name, f"{name}_unbroken", runs.UNBROKEN)
            for file in (Path(name, "config.toml"), Path(name, "run.json")):
                file.write_text(file.read_text().replace(str(Path.cwd()), ".."))
            unneeded = shutil.ignore_patterns(".lock", "report.html")
            shutil.copytree(name, out / "stopped" / name, ignore=unneeded)
            (out / "unbroken" / name).mkdir(parents=True)
            for result in ("metrics.jsonl", "model.safetensors", "ledger.jsonl"):
                if (file := Path(f"{name}_unbroken", result)).exists():
                    shutil.copy(file, out / "unbroken" / name)


if __name__ == "__main__":
    page, folder = (Path(argument).absolute() for argument in sys.argv[1:])
    record_interface(page, folder / "interface.json")
    record_runs(folder)
