"""A PostgreSQL server of the tests' own, on loopback. Its fixture is `postgresql`."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from tests import needs


class Database(NamedTuple):
    """`url` has no password. Its user may do anything, so only the reader stops a write."""

    url: str
    password: str
    stopped: Any  # a context in which the server is down

    def run(self, statements):
        """Commits them, and gives the rows of the last, if it has any."""
        import psycopg

        with psycopg.connect(self.url, password=self.password) as connection:
            cursor = connection.execute(statements)
            return cursor.fetchall() if cursor.description else None


@pytest.fixture(scope="session")
def postgresql():
    debians = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    if not (initdb := shutil.which("initdb") or (debians and debians[-1])):
        pytest.skip(needs.POSTGRESQL)
    # Not under pytest's folder, which only its owner may enter.
    with tempfile.TemporaryDirectory() as folder, _server(Path(initdb), Path(folder)) as database:
        yield database


@contextlib.contextmanager
def _server(initdb, folder):
    user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root.
    password = "s3cret:p@ss/word"
    (folder / "password").write_text(password)
    for path in [folder, folder / "password"] if user else ():
        shutil.chown(path, user)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def run(program, *arguments):
        command = [initdb.resolve().with_name(program), "-D", "data", *arguments]
        ended = subprocess.run(command, cwd=folder, user=user, capture_output=True, text=True)
        assert ended.returncode == 0, ended.stderr

    login = "-U", "tester", "--pwfile=password", "--auth=scram-sha-256"
    run("initdb", *login, "--encoding=UTF8", "--locale=C", "--no-sync")
    settings = f"-h 127.0.0.1 -p {port} -F -c unix_socket_directories= -c timezone=Asia/Kolkata"
    start = "pg_ctl", "start", "-w", "-l", "log", "-o", settings

    @contextlib.contextmanager
    def stopped():
        run("pg_ctl", "stop", "-w", "-m", "fast")
        try:
            yield
        finally:
            run(*start)

    run(*start)
    try:
        yield Database(f"postgresql://tester@127.0.0.1:{port}/postgres", password, stopped)
    finally:
        run("pg_ctl", "stop", "-w", "-m", "immediate")
