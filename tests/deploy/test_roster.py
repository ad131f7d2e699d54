import errno
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import fedweave as fw
from fedweave.deploy import Identity, Roster
from tests.deploy.federations import federation, parties, plain_total
from tests.deploy.operators import GOLDEN, command

TEXT = (GOLDEN / "roster.toml").read_text()


@pytest.fixture
def path(tmp_path):
    return shutil.copyfile(GOLDEN / "roster.toml", tmp_path / "roster.toml")


def test_version_1_is_read_and_written(path):
    roster, identity = Roster(path), Identity(GOLDEN / "throwaway_identity")
    roles = [(role, each.name) for role, each in roster.parties]
    assert roles == [("coordinator", "hub"), ("site", "throwaway"), ("revoked", "gone")]
    assert roster.sites["throwaway"].has_signed(identity._sign(b"this"), b"this")
    assert not roster.coordinator.has_signed(identity._sign(b"this"), b"this")
    roster.revoke("throwaway")
    assert path.read_text() == TEXT.replace('"site"', '"revoked"')


def test_a_revoked_site_returns_only_with_a_new_key(path, tmp_path):
    running, roster = Roster(path), Roster(path)
    roster.revoke("throwaway")
    assert running.sites == {}
    with pytest.raises(fw.FedweaveError, match="That key was revoked"):
        roster.add(GOLDEN / "throwaway_identity")
    new = Identity.create("throwaway", tmp_path / "new")
    roster.add(tmp_path / "new")
    assert running.sites["throwaway"].pem == new.certificate.pem


def test_a_running_party_keeps_its_roster_through_a_bad_edit(path):
    roster = Roster(path)
    path.write_text("version =")
    with pytest.warns(UserWarning, match="stays as it was"):
        assert [*roster.sites] == ["throwaway"]


def test_a_revocation_is_seen_after_a_read_that_failed(path):
    running = Roster(path)
    Roster(path).revoke("throwaway")
    failure = OSError(errno.EMFILE, "Too many open files")
    with mock.patch("pathlib.Path.read_text", side_effect=failure), pytest.warns() as warned:
        assert [*running.sites] == [*running.sites] == ["throwaway"]
    assert len(warned) == 1 and running.sites == {}


def test_edits_at_the_same_time_are_all_kept(path, tmp_path):
    names = [f"site {k}" for k in range(8)]
    for name in names:
        Identity.create(name, tmp_path / name)
    with ThreadPoolExecutor(len(names)) as pool:
        [*pool.map(lambda name: Roster(path).add(tmp_path / name), names)]
        assert [*Roster(path).sites] == [*names, "throwaway"]
        [*pool.map(lambda name: Roster(path).revoke(name), names)]
    assert [*Roster(path).sites] == ["throwaway"]


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("version = 1", "version = 2", "reads version = 1"),
        ('"site"', '"coordinator"', "one coordinator"),
        ('"site"', '"admin"', "admin"),
        ('name = "gone"', 'name = "here"', "'gone'.s certificate under 'here'"),
        ("MII", "???", "is no party's certificate"),
    ],
)
def test_a_damaged_roster_is_refused(path, old, new, said):
    path.write_text(TEXT.replace(old, new))
    with pytest.raises(fw.FedweaveError, match=said) as caught:
        Roster(path)
    assert isinstance(caught.value, ValueError)


def test_a_missing_roster_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"absent\.toml cannot be read: No such file") as caught:
        Roster(tmp_path / "absent.toml")
    assert isinstance(caught.value, fw.FedweaveError)


def test_a_roster_survives_a_windows_editor(path):
    path.write_text(TEXT, "utf-8-sig", newline="\r\n")
    assert Roster(path).coordinator.pem == Roster(GOLDEN / "roster.toml").coordinator.pem


def test_a_key_must_belong_to_its_certificate(tmp_path):
    Identity.create("north", tmp_path)
    shutil.copyfile(GOLDEN / "throwaway_identity/key.pem", tmp_path / "key.pem")
    with pytest.raises(fw.FedweaveError, match="not the key of the certificate"):
        Identity(tmp_path)


@pytest.mark.parametrize("name", ["mercy west", "Mercy  West", "HUB"])
def test_a_name_that_tls_cannot_tell_from_another_is_refused(tmp_path, name):
    _, path = parties(tmp_path, ["Mercy West"])
    Identity.create(name, tmp_path / "twin")
    with pytest.raises(fw.FedweaveError, match=r"already\. TLS cannot tell"):
        Roster(path).add(tmp_path / "twin")
    with open(path, "a") as file:  # as an earlier release would have added it
        pem = (tmp_path / "twin/certificate.pem").read_text()
        file.write(f'[[parties]]\nname = "{name}"\nrole = "site"\ncertificate = """{pem}"""\n')
    assert name in Roster(path).sites


def test_new_keys_at_both_ends_keep_the_approvals_and_the_counts(tmp_path):
    with federation(tmp_path, ["a", "b"]) as real:
        real.offer(plain_total, rounds=2)
        real.start()
        real.ready()
        real.call(plain_total, real.cohort)
        real.stop("a"), real.stop("b")
        real.coordinator.close()
        for name in "hub", "a":
            real.identities[name] = Identity.create(name, tmp_path / f"new {name}")
            assert (
                command("identity", "replace", tmp_path / f"new {name}", "--roster", real.roster)
                == 0
            )
        assert [role for role, _ in Roster(real.roster).parties].count("revoked") == 2
        for old in "a", "new a":
            assert command("identity", "replace", tmp_path / old, "--roster", real.roster) == 2

        real.coordinator = real.listening("127.0.0.1:0")
        real.offer(plain_total, rounds=2)
        real.start(approve=lambda review: False)
        real.ready()
        assert real.call(plain_total, real.cohort) == 32
        with pytest.raises(fw.FedweaveError, match="2 rounds that were approved are used up"):
            real.call(plain_total, real.cohort)
