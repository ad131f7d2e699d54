from pathlib import Path

import pytest

from tests.deploy.operators import command


@pytest.fixture(autouse=True)
def keys(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "hub", "north":
        assert command("identity", "new", name, "--out", name) == 0


def test_a_roster_shows_the_fingerprint_that_the_site_saw(capsys):
    assert command("identity", "new", "St Mary's") == 0
    fingerprint = capsys.readouterr().out.split()[-1]
    assert Path("identity/key.pem").stat().st_mode & 0o077 == 0
    assert command("identity", "add", "--coordinator", "hub", "north") == 0
    assert command("identity", "add", "identity/certificate.pem") == 0
    assert command("identity", "revoke", "north") == 0
    capsys.readouterr()
    assert command("identity", "list") == 0
    rows = [line.split(maxsplit=2) for line in capsys.readouterr().out.splitlines()]
    assert [row[0] for row in rows] == ["coordinator", "revoked", "site"]
    assert rows[2][1:] == [fingerprint, "St Mary's"]
    assert "PRIVATE" not in Path("roster.toml").read_text()


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["new", "other", "--out=north"], "exists already"),
        (["new", "a\x1b[2J"], "printable text"),
        (["add", "north"], "has 'north' already"),
        (["add", "north/key.pem"], "That is a private key"),
        (["add", "--coordinator", "north"], "has its coordinator"),
        (["add", "north", "--roster=new.toml"], "Start one with --coordinator"),
        (["add", "--coordinator", "hub", "nroth", "--roster=new.toml"], "Cannot read nroth"),
        (["revoke", "hub"], "There is no site 'hub'"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(words, said, capsys):
    def files():
        return {path: path.read_bytes() for path in Path().rglob("*.*")}

    assert command("identity", "add", "--coordinator", "hub", "north") == 0
    before = files()
    assert command("identity", *words) == 2
    assert said in capsys.readouterr().err
    assert files() == before
