"""A query reads as its table would in CSV, writes nothing, and shows no password."""

import contextlib
import sqlite3
import traceback
from urllib.parse import quote

import pytest

import fedweave as fw
from fedweave.data import load
from tests.data.tables import contents, write
from tests.experiment.experiments import command

PASSWORD = "FEDWEAVE_DB_PASSWORD"
CSV = """site,dose,seen,at,stay,smoker,big,ward
9007199254740993,1.250,2024-01-15,2024-01-15 06:30:00,1.5,true,1099511627777,50% :x
9007199254740993,,,,,,2,
9007199254740992,1200,2024-03-28,2024-03-28 00:00:00.25,0.25,false,3,O'Neil
"""
ROWS = """
    (9007199254740993, 1.250, '2024-01-15', '2024-01-15 12:00+05:30', '36 hours', true,
        1099511627777, '50% :x'),
    (9007199254740993, NULL, NULL, NULL, NULL, NULL, 2, NULL),
    (9007199254740992, 1200, '2024-03-28', '2024-03-28 00:00:00.25Z', '6 hours', false,
        3, 'O''Neil')"""


@pytest.fixture
def clinic(postgresql, monkeypatch):
    monkeypatch.setenv(PASSWORD, postgresql.password)
    postgresql.run(f"""
        DROP TABLE IF EXISTS visits; DROP SEQUENCE IF EXISTS tickets; CREATE SEQUENCE tickets;
        CREATE TABLE visits (site bigint, dose numeric(7, 3), seen date, at timestamptz,
            stay interval, smoker boolean, big bigint, ward text);
        INSERT INTO visits VALUES {ROWS}""")
    return postgresql


@pytest.fixture
def sqlite(tmp_path):
    path = tmp_path / "a #1.db"
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.execute("CREATE TABLE visits (site, dose, seen, scan)")
        rows = [("ab"[k % 2], k / 8 if k else None, "2024-01-15", b"\0") for k in range(40)]
        database.executemany("INSERT INTO visits VALUES (?, ?, ?, ?)", rows)
        database.commit()
    return path


def test_types_read_as_they_do_in_csv(clinic, tmp_path):
    query = "select * from visits where coalesce(ward, '') not like '%:none%';"
    data = load(clinic.url, "site", query=query, dtypes={"at": "float64"})
    twin = load(write(tmp_path / "t.csv", CSV), "site", dtypes={"at": "float64"})
    assert data.client_ids == ["9007199254740992", "9007199254740993"]
    assert contents(data)[1]["dose"] == [1200, 1.25, None]
    assert (contents(data), data.batch_type) == (contents(twin), twin.batch_type)


def test_a_long_result_keeps_its_order(clinic):
    data = load(clinic.url, query="select generate_series(1, 3000) as n")
    assert data.column("n").tolist() == list(range(1, 3001))


@pytest.mark.parametrize(
    "query",
    [
        "delete from visits returning *",
        "with gone as (delete from visits returning *) select * from gone",
        "select * from visits; commit; delete from visits; commit",
        "commit; delete from visits returning *",
        "select nextval('tickets') as ticket",
        "drop table visits",
    ],
)
def test_a_query_cannot_write(query, clinic):
    with pytest.raises(fw.FedweaveError, match="read-only"):
        load(clinic.url, query=query)
    assert clinic.run("select count(*), nextval('tickets') from visits") == [(3, 1)]


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("select * from visit", 'relation "visit" does not exist'),
        ("select * from visits where false", "has no rows"),
        ("select 1 as x, 2 as x", "both called 'x'"),
        ("select array[1] as x", "row 1: the column 'x' holds lists"),
        ("select 1 / (2000 - n) as x from generate_series(1, 3000) n", "division by zero"),
        (None, "URL and a query"),
    ],
)
def test_a_bad_query_is_explained_without_the_password(query, message, clinic, monkeypatch):
    monkeypatch.delenv(PASSWORD)
    url = clinic.url.replace("@", f":{quote(clinic.password, safe='')}@")
    with pytest.raises(fw.FedweaveError, match=message) as caught:
        load(url, query=query)
    assert "s3cret" not in "".join(traceback.format_exception(caught.value))
    assert caught.value.location is None


def test_a_wrong_password_is_not_shown(clinic, monkeypatch):
    monkeypatch.setenv(PASSWORD, "hunter2")
    unescaped = [
        clinic.url.replace("@", f":x@{rest}@") for rest in ("hunter2", "127.0.0.1/hunter2")
    ]
    for url in clinic.url, *unescaped, "postgresql://a:hunter2/b":
        with pytest.raises(fw.FedweaveError, match=f"{PASSWORD}|URL|%40") as caught:
            load(url, query="select 1 as x")
        assert "hunter2" not in caught.value.message


def test_postgresqls_own_variable_serves_too(clinic, monkeypatch):
    monkeypatch.delenv(PASSWORD)
    monkeypatch.setenv("PGPASSWORD", clinic.password)
    assert contents(load(clinic.url, query="select 1 as x"))[1] == {"x": [1]}


def test_the_commands_take_a_query(clinic, capsys):
    options = clinic.url, "--query", "select site, dose from visits", "--client", "site"
    assert command("inspect", *options) == command("stats", *options, "--json") == 0
    shown = capsys.readouterr().out
    assert "3 rows, 2 clients" in shown and '"mean": 600.625' in shown


def test_an_experiment_trains_on_a_query_and_stores_no_password(clinic, tmp_path):
    query = "select n % 2 as site, n % 7 as x, sqrt(n) as y from generate_series(1, 60) n"
    data = {"url": clinic.url, "query": query, "client": "site", "target": "y"}
    experiment = {"data": data, "rounds": 1, "training": {"baselines": False}}
    fw.experiment.run(experiment, out=tmp_path / "run", progress=False)
    stored = b"".join(p.read_bytes() for p in (tmp_path / "run").rglob("*") if p.is_file())
    assert query.encode() in stored and b"s3cret" not in stored


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"url": "postgresql://me:hunter2@127.0.0.1/a", "query": "select 1"}, PASSWORD),
        ({"url": "postgresql://127.0.0.1/a?password=hunter2", "query": "select 1"}, PASSWORD),
        ({"url": "host=127.0.0.1 password=hunter2", "query": "select 1"}, "must be like"),
        ({"path": "postgresql://me:hunter2@127.0.0.1/a"}, "as data.url and data.query"),
        ({"url": "postgresql://127.0.0.1/a"}, "together"),
        ({"path": __file__, "query": "select 1"}, "together"),
        ({"url": "sqlite:///nowhere.db", "query": "select 1"}, "there is no .*nowhere.db"),
    ],
)
def test_an_experiments_database_is_checked_before_it_is_stored(data, message):
    with pytest.raises(fw.FedweaveError, match=message) as caught:
        fw.experiment.run({"data": data | {"target": "y"}})
    assert "hunter2" not in caught.value.message


def test_sqlite_by_its_url_or_its_path(sqlite):
    for source in f"sqlite:///{sqlite}", sqlite:
        data = load(source, "site", query="select * from visits limit 3", drop=["scan"])
        assert contents(data) == (
            ["a", "a", "b"],
            {"dose": [None, 0.25, 0.125], "seen": [19737] * 3},
        )


def test_an_experiment_finds_a_sqlite_file_from_its_own_folder(sqlite):
    from fedweave.experiment.config import file

    text = '[data]\nurl = "sqlite:///a #1.db"\nquery = "select * from visits"\ntarget = "dose"\n'
    assert file.read(write(sqlite.with_name("e.toml"), text), ()).data.url == f"sqlite:///{sqlite}"


def test_sqlite_writes_no_file(sqlite):
    before, other = sqlite.read_bytes(), sqlite.with_name("other.db")
    writes = "delete from visits returning *", f"vacuum into '{other}'", f"attach '{other}' as o"
    for source, query in [*((sqlite, query) for query in writes), (other, "select 1 as x")]:
        with pytest.raises(fw.FedweaveError, match="read-only"):
            load(source, query=query)
    assert (sqlite.read_bytes(), list(sqlite.parent.iterdir())) == (before, [sqlite])
