"""Writes are durable, a failed one names its file, and a path is shown as text."""

import contextlib
import errno
import json
import lzma
import os
import resource
import shutil
import stat
import tempfile
from pathlib import Path

import pytest

import fedweave as fw
from fedweave import files
from fedweave.data import store
from tests.experiment.experiments import command

TESTS = Path(__file__).parent
WRITES = {
    "atomically": lambda path, data: files.write_atomically(path, [data]),
    "new": lambda path, data: files.write_new(path, [data]),
    "append": lambda path, data: files.append(path, data, durable=True),
}
HOSTILE, SHOWN = "a\x1b[2Jb", r"a\x1b[2Jb"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@contextlib.contextmanager
def room_for(size):
    """The kernel's limit on a file's size fails writes part of the way, as a full disk does."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def is_folder(descriptor):
    return stat.S_ISDIR(os.fstat(descriptor).st_mode)


@pytest.mark.parametrize("kind", WRITES)
def test_a_file_is_synced_and_closed_before_its_renaming_and_its_folder_after(kind, monkeypatch):
    events, descriptors, replace = [], [], os.replace

    def syncing(descriptor):
        descriptors.append(descriptor)
        events.append(
            "folder" if is_folder(descriptor) else f"{os.fstat(descriptor).st_size} bytes"
        )

    def replacing(source, target):
        with pytest.raises(OSError, match="Bad file descriptor"):
            os.fstat(descriptors[0])
        events.append("renamed")
        replace(source, target)

    monkeypatch.setattr(os, "fsync", syncing)
    monkeypatch.setattr(os, "replace", replacing)
    WRITES[kind](Path("file"), b"abc")
    assert events == ["3 bytes", *["renamed"] * (kind == "atomically"), "folder"]
    assert {path.name: path.read_bytes() for path in Path().iterdir()} == {"file": b"abc"}


def test_a_folder_that_cannot_be_synced_is_tolerated_but_a_failing_disk_is_not(monkeypatch):
    def syncing(descriptor):
        if is_folder(descriptor):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", syncing)
    code = errno.EINVAL
    files.write_atomically(Path("file"), [b"abc"])
    code = errno.EIO
    with pytest.raises(OSError, match="Cannot write file: Input/output error"):
        files.write_atomically(Path("file"), [b"abc"])


@pytest.mark.parametrize("kind", WRITES)
def test_a_failed_write_names_its_file_as_text(kind):
    with pytest.raises(fw.FedweaveError) as caught, room_for(10):
        WRITES[kind](Path(HOSTILE + "\n"), bytes(100))
    assert caught.value.message == f"Cannot write {SHOWN}\\n: File too large."
    assert caught.value.errno == errno.EFBIG
    assert kind == "append" or not os.listdir()


@pytest.mark.parametrize("kind", ["atomically", "new"])
def test_a_failed_write_leaves_the_earlier_file(kind):
    Path("file").write_bytes(b"old")
    with pytest.raises(OSError, match="Cannot write file"), room_for(10):
        WRITES[kind](Path("file"), bytes(100))
    assert {path.name: path.read_bytes() for path in Path().iterdir()} == {"file": b"old"}


def test_a_key_that_cannot_be_written_is_named_and_can_be_made_again():
    create = fw.deploy.Identity.create
    with pytest.raises(OSError, match=r"Cannot write keys/key\.pem"), room_for(10):
        create("north", "keys")
    assert create("north", "keys").name == "north"
    assert stat.S_IMODE(os.stat("keys/key.pem").st_mode) == 0o600


def write_source(name):
    leaf = {"users": ["a"], "user_data": {"a": {"x": [[0.5] * 9] * 99, "y": [1] * 99}}}
    content = {
        "table.csv": b"x,y\n" + b"1,2\n" * 999,
        "leaf.json": json.dumps(leaf).encode(),
        "tff.sqlite.lzma": lzma.compress((TESTS / "vectors/clients.sqlite").read_bytes()),
    }
    Path(name).write_bytes(content[name])


@pytest.mark.parametrize("name", ["table.csv", "leaf.json", "tff.sqlite.lzma"])
def test_a_temporary_file_with_no_room_names_its_folder(name, monkeypatch):
    monkeypatch.setattr(store, "MEMORY_BYTES", 1)
    write_source(name)
    load, folder = fw.data.load, tempfile.gettempdir()
    with pytest.raises(fw.FedweaveError) as caught, room_for(100):
        load(name, split="train" if "tff" in name else None)
    assert f"Cannot write a temporary file in {folder}: File too large" in caught.value.message


@pytest.mark.parametrize("rows", [2, 2000], ids=["its spare rows", "its rows"])
def test_a_column_with_no_room_on_disk_names_the_folder(rows, monkeypatch):
    monkeypatch.setattr(store, "MEMORY_BYTES", 1)
    from_arrays, folder = fw.data.ClientData.from_arrays, tempfile.gettempdir()
    with pytest.raises(fw.FedweaveError, match=f"{folder}.*TMPDIR"), room_for(100):
        from_arrays({"x": [0.5] * rows}, [0] * rows)


def test_predictions_that_cannot_be_written_name_where_they_were_going(capsys, monkeypatch):
    def refusing(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    predict = "predict", TESTS / "cli/golden_model_v1.safetensors", "rows.csv"
    Path("rows.csv").write_text("dose,ward\n1,east\n")
    monkeypatch.setattr(os, "fsync", refusing)
    assert command(*predict, "--out", "out.csv") == 2
    assert "Error: Cannot write out.csv: No space left" in capsys.readouterr().err
    assert os.listdir() == ["rows.csv"]
    for arguments in (predict, ("inspect", "rows.csv")):
        with monkeypatch.context() as patch:
            patch.setattr("sys.stdout.flush", refusing)
            assert command(*arguments) == 2
        assert "Error: Cannot write standard output: No space left" in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments",
    [
        ("report", HOSTILE),
        ("report", f"{HOSTILE}/absent"),
        ("report", HOSTILE, "--out", f"{HOSTILE}/run.json"),
        ("evaluate", HOSTILE, "absent.csv"),
        ("predict", f"{HOSTILE}/absent", "absent.csv"),
        ("explain", f"{HOSTILE}/run.json"),
        ("inspect", f"{HOSTILE}/absent.npz"),
        ("train", "absent.csv", "--out", HOSTILE),
        ("join", "no address", "--data", f"{HOSTILE}/absent"),
        ("identity", "new", "north", "--out", HOSTILE),
        ("identity", "add", "absent.pem", "--roster", f"{HOSTILE}/absent"),
    ],
    ids=lambda arguments: arguments[0],
)
def test_a_command_shows_a_path_as_text(arguments, capsys):
    shutil.copytree(TESTS / "experiment/golden_run_v1/dp", HOSTILE)
    command(*arguments)
    printed = "".join(capsys.readouterr())
    assert SHOWN in printed
    assert "\x1b" not in printed


def test_an_error_in_python_shows_a_path_as_text():
    with pytest.raises(fw.FedweaveError) as caught:
        fw.load(HOSTILE)
    assert SHOWN in str(caught.value)
    assert "\x1b" not in str(caught.value)
