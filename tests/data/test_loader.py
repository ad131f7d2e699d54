"""One table, as people and programs save it, gives one result or a message that names the cause."""

import datetime
import gzip
import json
import mmap
import tempfile
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fedweave as fw
from fedweave.data import load, store
from fedweave.data.tables import cells
from tests.data.tables import contents, workbook, write
from tests.test_files import room_for

CLEAN = """site,age,weight,smoker,seen
007,34,71.5,Yes,2024-01-15
São Paulo,47,,No,2024-03-28
007,1200,-3.125,No,2024-02-03
"""
RIGHT = (
    ["007", "007", "São Paulo"],
    {
        "age": [34, 1200, 47],
        "weight": [71.5, -3.125, None],
        "smoker": ["Yes", "No", "No"],
        "seen": [19737, 19756, 19810],
    },
)
NAMES = ["site", "age", "weight", "smoker", "seen"]
RECORDS = [
    ["007", 34, 71.5, "Yes", datetime.date(2024, 1, 15)],
    ["São Paulo", 47, None, "No", datetime.date(2024, 3, 28)],
    ["007", 1200, -3.125, "No", datetime.date(2024, 2, 3)],
]
FRAME = pd.DataFrame(RECORDS, columns=NAMES)
BODY = CLEAN.partition("\n")[2]
SEMICOLONS = CLEAN.replace(",", ";")

LAYOUTS = {
    "clean": CLEAN,
    "byte order mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "no last line end": CLEAN.rstrip(),
    "empty rows": CLEAN.replace("\n007", "\n\n  \n,,,,\n007") + "\n",
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": SEMICOLONS.replace(".", ",").replace("1200", "1.200"),
    "thousands": CLEAN.replace("1200", '"1,200"'),
    "spaces": CLEAN.replace(",", " , ").replace("Yes ", '"Yes"'),
    "last separator": CLEAN.replace("\n", ",\n"),
    "last separator below the header": CLEAN.replace(BODY, BODY.replace("\n", ",\n")),
    "excel's sep line": "sep=;\n" + SEMICOLONS,
    "title": "Visits, by site\n\n" + CLEAN,
    "padded title": "Visits;;;;\nExported;2024-05-01;;;\n;;;;\n" + SEMICOLONS,
    "two titles with commas": "Visits, by site\nMay, 2024\n\n" + SEMICOLONS.replace(".", ","),
    "groups of columns": ",Patient,,Habits,Visit\n" + CLEAN,
    "letter case": CLEAN.replace("site", "SITE "),
    "decomposed accent": CLEAN.replace("ã", "a\u0303"),
    "NA": CLEAN.replace(",,", ",NA,"),
    "gzip": gzip.compress(CLEAN.encode()),
}


@pytest.fixture(params=["in memory", "on disk"])
def either_way(request, monkeypatch):
    if request.param == "on disk":
        monkeypatch.setattr(cells, "WAITING_BYTES", 0)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout, tmp_path, either_way):
    data = load(write(tmp_path / "visits.any", LAYOUTS[layout]), "site")
    assert contents(data) == RIGHT
    assert str(data.batch_type) == "<age=int32[?],seen=int32[?],smoker=str[?],weight=float32[?]>"


def json_lines(path):
    records = [{k: v for k, v in zip(NAMES, row, strict=True) if v is not None} for row in RECORDS]
    return write(path, "\n\n".join(json.dumps(record, default=str) for record in records))


SOURCES = {
    "pandas": lambda path: FRAME,
    "pandas with an index": lambda path: FRAME.astype({"seen": "datetime64[ns]"}).set_index("site"),
    "arrow": lambda path: pa.Table.from_pandas(FRAME),
    "parquet": lambda path: FRAME.set_axis([5, 9, 2]).to_parquet(path) or path,
    "json lines": json_lines,
    "workbook": lambda path: workbook(path, Notes=[["hi"]], Data=[["Visits"], [], NAMES, *RECORDS]),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_kinds_of_source(kind, tmp_path):
    assert contents(load(SOURCES[kind](tmp_path / "visits"), "site")) == RIGHT


@pytest.mark.parametrize("kind", ["pandas", "json lines", "workbook"])
def test_a_typed_number_has_no_decimal_mark(kind, tmp_path):
    data = load(SOURCES[kind](tmp_path / "visits"), "site", schema={"weight": {"decimal": ","}})
    assert contents(data) == RIGHT


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("site,x\n", "has no rows"),
        ("site,x\na,1\n\n,2\n", "line 4, column 'site': '' names no client"),
        ("site,x,x \na,1,2\n", "line 1: columns 2 and 3 are both called 'x'"),
        ("site,x,y\na,1,2\nb,3\nc,4,5\n", "line 3: found 2 fields .* line 1 names 3"),
        ("site,x\na,1\nb,3,5\nc,4\n", "line 3: found 3 fields .* Put quotes"),
        ("site,x\na,1,\nb,3\n", "line 3: found 2 fields .* the rows above have 3"),
        ("site,x\na,1,5\nb,3,5\n", "line 2: found 3 fields"),
        ('site,x\na,"two\nlines"\nb,"open\nc,d\n', "line 4: a quote opens here"),
        ('Title\n\nsite,x,y\na,"two\nlines",1\n\nb,t,2\nb,t,oops\n', "line 8, column 'y': 'oops'"),
        ("site,x\na,1\nb,2\nTotal,3\n", "line 4, column 'site': 'Total' marks a row of totals"),
        ("site,x,y\na,1,2\nb,3,4\nSource: ward book,,\n", "line 4.* looks like a note"),
        ("site,x\na,1\nb,2\nMean,1.5\n", "line 4, column 'site': 'Mean' marks a row of means"),
        ("site,x\nMercy,1\nmercy,2\n", "line 3.*'mercy' may be the client 'Mercy'"),
        ("site,x\nMercy,1\nMercy.,2\n", "line 3.*'Mercy.' may be the client 'Mercy'"),
        ("site,x\n7,1\n7.0,2\n", "line 3.*'7.0' may be the client '7'"),
        ("site,x,y\na,1,2\nsite,x,y\nb,3,4\n", "line 3: the header is repeated"),
        ("a,1.5\nb,2\n", "line 1: expected the columns' names.* --columns"),
        ("sites,x\na,1\n", "no column 'site'.* Did you mean 'sites'"),
        ("site\na\n", "no column to read"),
        ("site,x\né,1\n".encode("cp1252"), "is not UTF-8 text"),
        (gzip.compress(CLEAN.encode())[:-9], "is damaged"),
        (b"PAR1 and no more", "is damaged, cut short or not Parquet"),
        (b"PK\3\4 and no more", "not a workbook"),
        ('{"site": "a", "x": 1}\n{"site": "a", "x": \n', "line 2: expected one whole JSON"),
        ('{"site": "a", "x": 1, "x": 2}\n', "line 1: .* 'x' recurs"),
        ('{"site": "a", "x": [1]}\n', "line 1: the column 'x' holds lists"),
    ],
)
def test_bad_files_are_refused_with_the_place(text, message, tmp_path, either_way):
    with pytest.raises(fw.FedweaveError, match=f"bad.csv.*{message}|{message}.*bad.csv"):
        load(write(tmp_path / "bad.csv", text), "site")


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("nowhere.csv", {}, "Cannot read nowhere.csv"),
        ({"x": [1]}, {}, "from_arrays"),
        (pd.DataFrame([[1, 2]], columns=["x", "x"]), {}, "both called 'x'"),
        (pd.DataFrame({"c": [1.0, None], "x": [1, 2]}), {"client": "c"}, "row 2.* no client"),
        (pa.table({"x": [[1]]}), {}, "holds lists"),
        (FRAME, {"drop": ["wieght"]}, "Did you mean 'weight'"),
        (FRAME, {"drop": NAMES}, "no column to read"),
        (FRAME, {"drop": "age"}, "list of columns' names"),
        (FRAME, {"schema": {"height": "number"}}, "no column 'height'"),
        (
            FRAME,
            {"client": "site", "dtypes": {"weight": "int32"}},
            "row 1.* cannot be read as int32",
        ),
        (FRAME, {"client": "site", "dtypes": {"smoker": "int32"}}, "is a category"),
        (FRAME, {"split": "test"}, "no splits"),
        (FRAME, {"separator": "::"}, "one character"),
        (FRAME, {"encoding": "runic"}, "no encoding"),
    ],
)
def test_bad_arguments(source, options, message):
    with pytest.raises(fw.FedweaveError, match=message):
        load(source, **options)


def test_a_client_called_total_is_a_client(tmp_path):
    path = write(tmp_path / "t.csv", "brand,price\nEsso,1.5\nShell,1.6\nTotal,1.7\n")
    assert load(path, "brand").client_ids == ["Esso", "Shell", "Total"]


def test_notes_as_wide_as_the_table_are_passed_over(tmp_path):
    path = write(tmp_path / "t.csv", "Exported,2024-01-01\nBy,Ann\nsite,x\na,1\nb,2\n")
    assert contents(load(path, "site")) == (["a", "b"], {"x": [1, 2]})
    with pytest.raises(fw.FedweaveError, match="no column 'a'"):
        load(write(path, "site,x\na,1\nb,2\n"), "a")


def test_a_last_row_with_only_its_client_is_a_record(tmp_path):
    path = write(tmp_path / "t.csv", "site,x,y\nNorth Bay,1,2\nb,3,4\nNorth Bay,,\n")
    assert load(path, "site").sizes.tolist() == [2, 1]


def test_ids_of_a_declared_client_column_are_taken_as_typed(tmp_path):
    path = write(tmp_path / "t.csv", "id,x\naB,1\nAb,2\n")
    assert load(path, "id", schema={"id": "category"}).client_ids == ["Ab", "aB"]


def test_a_whole_float_names_the_same_client_in_any_source():
    assert load(pd.DataFrame({"c": [7.0, 10.0], "x": [1, 2]}), "c").client_ids == ["10", "7"]


@pytest.mark.parametrize("client", ["c", None])
def test_a_separator_inside_quotes_is_text(client, tmp_path):
    path = write(tmp_path / "t.csv", 'c,"dose; mg"\na,"x;y"\nb,"z;w"\n')
    assert contents(load(path, client))[1]["dose; mg"] == ["x;y", "z;w"]


def test_a_doubtful_number_in_a_workbook_follows_only_cells_of_text(tmp_path):
    rows = [["x", "typed", "text"], ["1.200", 0.5, "2,5"]]
    path = workbook(tmp_path / "t.xlsx", A=rows)
    assert contents(load(path))[1] == {"x": [1200], "typed": [0.5], "text": [2.5]}
    with pytest.raises(fw.FedweaveError, match=r"'1\.200' may be 1\.2 or 1200"):
        load(path, drop=["text"])


def test_one_files_marks_do_not_settle_anothers_doubt(tmp_path):
    write(tmp_path / "a.csv", "x,y\n2.5,1\n")
    write(tmp_path / "b.csv", "x;y\n1.200;0,5\n")
    with pytest.raises(fw.FedweaveError, match=r"b\.csv, line 2.* may be 1\.2 or 1200"):
        load(tmp_path)


@pytest.mark.parametrize(
    "text", ['[\n {\n  "c": 1\n }\n]\n', '// exported today\n{"c": 1, "x": 2}\n']
)
def test_a_json_file_is_never_read_as_csv(text, tmp_path):
    with pytest.raises(fw.FedweaveError, match="line 1: expected one whole JSON object"):
        load(write(tmp_path / "t.json", text))


def test_options_settle_what_a_file_does_not_show(tmp_path):
    path = write(tmp_path / "t", "é 1\nb   2\n".encode("cp1252"))
    data = load(path, "c", columns=["c", "x"], separator=" ", encoding="cp1252")
    assert contents(data) == (["b", "é"], {"x": [2, 1]})
    book = workbook(tmp_path / "t.xlsx", A=[["c", "x"], ["a", 1]], B=[["c", "x"], ["b", 2]])
    with pytest.raises(fw.FedweaveError, match=r"several sheets.*'A', 'B' with sheet="):
        load(book, "c")
    assert contents(load(book, "c", sheet="b")) == (["b"], {"x": [2]})


def test_an_opendocument_sheet_loads_though_its_merged_cells_cannot_be_read(tmp_path):
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    rows = (f"<table:table-row>{(cell * 2).format(*row)}</table:table-row>" for row in ("cx", "71"))
    with zipfile.ZipFile(tmp_path / "t.ods", "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        book.writestr("content.xml", f'<table:table table:name="A">{"".join(rows)}</table:table>')
    assert contents(load(tmp_path / "t.ods", "c")) == (["7"], {"x": [1]})


def test_a_merged_cell_belongs_to_each_of_its_rows(tmp_path):
    book = openpyxl.load_workbook(workbook(tmp_path / "t.xlsx", A=[["c", "x"], [7, 1], [None, 2]]))
    book["A"].merge_cells("A2:A3")
    book.save(tmp_path / "t.xlsx")
    assert contents(load(tmp_path / "t.xlsx", "c")) == (["7", "7"], {"x": [1, 2]})


def test_a_folder_has_a_client_for_each_file_under_one_schema(tmp_path, either_way):
    write(tmp_path / "007.csv", "stage,smoker,dose\n3.0,Yes,1.5\n2.0,Yes,2\n")
    write(tmp_path / "b.tsv.gz", gzip.compress(b"Dose\tSmoker\tStage\n2,5\t yes\t3\n"))
    pq.write_table(
        pa.table({"stage": [3.0], "smoker": ["NO"], "dose": [4]}), tmp_path / "c.parquet"
    )
    write(tmp_path / "d.txt", "stage,smoker,dose\n")
    for stray in ["Notes.txt", "split.json", "README", "plot.PNG", ".hidden.csv", "~$lock.xlsx"]:
        write(tmp_path / stray, '{"about": "something else"}')
    data = load(tmp_path, schema={"stage": "category"})
    assert data.client_ids == ["007", "b", "c", "d"]
    assert contents(data) == (
        ["007", "007", "b", "c"],
        {"stage": ["3", "2", "3", "3"], "smoker": ["Yes"] * 3 + ["NO"], "dose": [1.5, 2, 2.5, 4]},
    )


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("b.csv", "x,z\n1,2\n", r"b\.csv has no column 'y', which .*a\.csv has"),
        ("b.csv", "x,y,z\n1,2,3\n", r"b\.csv has 'z', which .*a\.csv lacks"),
        ("b.csv", "x,y\n1,2\n3,high\n", r"b\.csv, line 3, column 'y': 'high'"),
        ("b.txt", "x,y\né,2\n".encode("cp1252"), r"b\.txt is not UTF-8"),
        ("st. mary", "u,v\n1,2\n", r"st\. mary has no column 'x'"),
        ("a.tsv", "x\ty\n1\t2\n", "would both be the client 'a'"),
    ],
)
def test_files_that_disagree(name, text, message, tmp_path):
    write(tmp_path / "a.csv", "x,y\n1,2\n")
    write(tmp_path / name, text)
    with pytest.raises(fw.FedweaveError, match=message):
        load(tmp_path)


@pytest.mark.parametrize("name", ["a*", "a[b]", "a?", "o'neil\"; --", "a\\b", "a{b,c}"])
def test_names_of_files_and_columns_stay_text(name, tmp_path):
    folder = tmp_path / "x=9"
    folder.mkdir()
    for stem, x in [("ab", 1), (name, 2)]:
        frame = pd.DataFrame({name: [name], "x": [x]})
        frame.to_csv(folder / f"{stem}.csv", index=False)
        frame.to_parquet(folder / f"{stem}.parquet")
    for suffix in ["csv", "parquet"]:
        assert contents(load(folder / f"{name}.{suffix}", name)) == ([name], {"x": [2]})


@pytest.mark.parametrize("name", ["<script>", "o'neil\"; --", "=1+1", "$path", "{0}@"])
def test_names_stay_text_in_a_frame_and_in_a_computation(name):
    frame = pd.DataFrame({"c": [name, "b"], name: [1.5, 2.0], "word": [name, name]})
    data = load(frame, "c", schema={name: {"missing": [name]}}, drop=["word"])
    first = fw.jax_computation(lambda batch: batch[name][0], data.batch_type)
    assert first(next(iter(data[name].batches(1)))) == 1.5


def test_a_stored_schema_reads_a_new_table_the_same_way(tmp_path):
    text = "site;seen;dose;smoker\na;13/01/2024;1,5;Yes\n"
    schema = load(write(tmp_path / "old.csv", text), "site").schema
    text = "SMOKER;id;dose\nYES;x;1,250\nnever seen;2;NA\nyes;3;1\n"
    new = load(write(tmp_path / "new.csv", text), schema=schema, keep=["dose", "smoker"])
    assert contents(new)[1] == {"dose": [1.25, None, 1], "smoker": ["Yes", "never seen", "Yes"]}
    with pytest.raises(fw.FedweaveError, match="no column 'seen'"):
        load(tmp_path / "new.csv", schema=schema, keep=["seen"])


def test_a_stored_header_serves_only_files_that_have_none(tmp_path):
    schema = load(write(tmp_path / "a", "1,2\n"), columns=["x", "y"]).schema
    for text in ["3,4\n", "y,x\n4,3\n"]:
        assert contents(load(write(tmp_path / "b", text), schema=schema))[1] == {"x": [3], "y": [4]}


def test_dtypes():
    frame = pd.DataFrame({"id": [2**40 + 1], "x": [0.1], "code": [3.0], "word": ["w"]})
    data = load(frame, dtypes={"x": "float64", "code": "str"})
    assert contents(data)[1] == {"id": [2**40 + 1], "x": [0.1], "code": ["3"], "word": ["w"]}
    found = str(load(frame, dtypes="float64", drop=["code"]).batch_type)
    assert found == "<id=float64[?],word=str[?],x=float64[?]>"


def test_a_table_past_the_memory_limits_keeps_its_order_and_leaves_no_file(tmp_path, monkeypatch):
    rows = np.arange(300_000)
    text = "c,x,word\n" + "".join(f"{k % 7},{k},w{k % 3}\n" for k in rows.tolist())
    path, scratch = write(tmp_path / "t.csv", text), tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setattr(store, "MEMORY_BYTES", 1000)
    data = load(path, "c")
    assert np.array_equal(data["3"]["x"], rows[3::7])
    assert data["3"]["word"].tolist() == [f"w{k % 3}" for k in rows[3::7]]
    assert isinstance(data["3"]["x"].base.base.obj, mmap.mmap)
    assert list(scratch.iterdir()) == []
    monkeypatch.setattr(cells, "WAITING_BYTES", 1 << 16)
    with room_for(1 << 20), pytest.raises(fw.FedweaveError, match="point TMPDIR at a larger"):
        load(path, "c")


def test_an_empty_json_lines_file_is_called_empty(tmp_path):
    with pytest.raises(fw.FedweaveError, match=r"t\.jsonl is empty"):
        fw.data.load(write(tmp_path / "t.jsonl", "\n"), "site")
