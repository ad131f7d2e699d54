"""Every name, parameter, command and flag of release 0.1.0 is still accepted."""

import json
from pathlib import Path

import pytest

import fedweave as fw
from fedweave.cli import app
from tests.release.interface import breaks, current, parameters_of

RELEASED = json.loads((Path(__file__).parent / "golden_0.1.0/interface.json").read_text())


def faults():
    return list(breaks(RELEASED, current(RELEASED)))


def test_nothing_released_is_broken():
    assert faults() == []


def test_a_lost_name_member_command_or_flag_is_noticed(monkeypatch):
    def report(runs: list[Path], to: Path | None = None):
        pass

    monkeypatch.delattr(fw.aggregators, "median")
    monkeypatch.delattr(fw.data.ClientData, "from_arrays")
    others = [c for c in app.registered_commands if c.callback.__name__ not in ("demo", "report")]
    monkeypatch.setattr(app, "registered_commands", others)
    app.command()(report)
    assert faults() == [
        "$ fedweave demo is gone",
        "$ fedweave report: --out VALUE is gone, has moved, or is passed in another way",
        "fedweave.aggregators.median is gone",
        "fedweave.data.ClientData.from_arrays is gone",
    ]


@pytest.mark.parametrize(
    ("new", "fault"),
    [
        (lambda x, /, b, c=1, *, d=print, **rest: 0, None),
        (lambda a, b=0, c=1, d=len, e=2, *more, f=3, **rest: 0, None),
        (lambda a, /, b, c=2, *, d=len, **rest: 0, "the default of c was 1, and is now 2"),
        (lambda a, /, b, c=1, *, d, **rest: 0, "d is now required"),
        (lambda a, /, b, c=1, *, d=len, e, **rest: 0, "e is new and required"),
        (lambda a, /, b, e=0, c=1, *, d=len, **rest: 0, "c is gone, has moved"),
        (lambda a, /, b, *, c=1, d=len, **rest: 0, "c is gone, has moved"),
        (lambda a, b, /, c=1, *, d=len, **rest: 0, "b is gone, has moved"),
        (lambda a, /, b, c=1, *, e=len, **rest: 0, "d is gone, has moved"),
        (lambda a, /, b, c=1, *, d=len: 0, "rest is gone, has moved"),
        (5, "cannot be called"),
    ],
)
def test_a_changed_signature_passes_only_if_every_old_call_still_works(new, fault):
    old = parameters_of(lambda a, /, b, c=1, *, d=len, **rest: 0)
    found = list(breaks({"f": old}, {"f": parameters_of(new)}))
    assert fault in found[0] if fault else not found
