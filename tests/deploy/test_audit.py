"""A site's audit log: its chain, and its rotation."""

import re
import shutil
from pathlib import Path

import pytest

from fedweave.deploy.site.audit import AUDIT, AuditLog
from tests.deploy.operators import command

GOLDEN = Path(__file__).parent


@pytest.fixture
def log(tmp_path):
    made = AuditLog(tmp_path)
    made.add("approved", manifest="m", policy="p")
    for call in "abc":
        made.add("began", run="run", program="hash", call=call)
        made.add("private", program="hash", call=call, content=["data"])
    return made


def reopened(log):
    (again := AuditLog(log.path.parent)).read()
    return again.memory


def verify(log, *more):
    return command("audit", "verify", log.path.parent, *more)


@pytest.mark.parametrize(
    ("change", "line"),
    [
        (lambda lines: [*lines[:2], lines[2].replace('"a"', '"z"'), *lines[3:]], 4),
        (lambda lines: lines[:2] + lines[3:], 3),
        (lambda lines: lines[1:], 1),
        (lambda lines: [*lines[:3], "junk\n", *lines[3:]], 5),
        (lambda lines: [lines[0], lines[2], lines[1], *lines[3:]], 2),
        (lambda lines: [*lines, '{"version":1,"time":"","event":"approved"}\n'], 8),
    ],
    ids=["changed", "removed", "first removed", "added", "reordered", "unchained"],
)
def test_tampering_is_found_at_its_line(log, change, line, capsys):
    assert verify(log) == 0
    log.path.write_text("".join(change(log.path.read_text().splitlines(True))))
    assert verify(log) == 2
    assert f"line {line}:" in capsys.readouterr().err


def test_a_head_that_was_noted_shows_a_log_that_was_cut_short(log, capsys):
    verify(log)
    [head] = re.findall("[0-9a-f]{64}", capsys.readouterr().out)
    kept = log.path.read_text().splitlines(True)
    log.add("Ready")
    assert verify(log, "--head", head) == 0
    log.path.write_text("".join(kept[:-1]))
    assert (verify(log), verify(log, "--head", head)) == (0, 2)


def test_a_crash_in_the_middle_of_a_line_breaks_nothing(log):
    with open(log.path, "a") as file:
        file.write('{"version":1,"ti')
    log.add("began", run="run", program="hash", call="d")
    assert verify(log) == 0 and reopened(log).count("run", "hash") == 4


def test_a_running_site_forgets_nothing_when_its_log_is_rotated(log, capsys):
    for call in "de":
        assert command("audit", "rotate", log.path.parent) == 0
        log.add("began", run="run", program="hash", call=call)
    assert verify(log) == 0 and "of 11 lines" in capsys.readouterr().out
    assert len(log.path.read_text().splitlines()) == 2
    assert reopened(log) == log.memory and log.memory.count("run", "hash") == 5
    assert (log.memory.approvals, log.memory.charged) == ({"m": {"p"}}, {"data": 3})

    first, second = sorted(log.path.parent.glob("audit-*"))
    second.rename(aside := second.with_name("aside"))
    assert verify(log) == 2
    aside.rename(second)
    first.unlink()
    assert verify(log) == 0 and "earlier files are not here" in capsys.readouterr().err


def test_nor_when_another_program_moves_it_away(log):
    log.path.rename(log.path.with_name("audit-1.jsonl"))
    log.add("Ready")
    assert reopened(log) == log.memory and verify(log) == 0


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_log_opens_and_its_chain_goes_on(tmp_path, version):
    stored = GOLDEN / ("golden_site_v1/" + AUDIT if version == 1 else "golden_audit_v2.jsonl")
    shutil.copy(stored, tmp_path / AUDIT)
    (log := AuditLog(tmp_path)).read()
    assert log.memory.count("run", "hash") == (1 if version == 1 else 3)
    log.add("Ready")
    assert verify(log) == 0
    log.path.write_text(log.path.read_text().replace('"run":', '"run": ', 1))
    assert verify(log) == 2
