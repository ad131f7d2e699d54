"""Tables as R, pandas, Spark, Excel and the statistical packages write them."""

import datetime
import gzip
import random
import re
import zipfile
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest

import fedweave as fw
from fedweave.data import load
from tests.data.tables import CASES, contents, workbook, write
from tests.needs import public_data

DOSES = (["a", "a", "b", "b"], {"dose": [1.5, 2, 0.5, 3], "outcome": ["yes", "no", "no", "yes"]})
FRAME = pd.DataFrame({"site": DOSES[0], **DOSES[1]})


@pytest.mark.parametrize("keep", [None, ["dose", "outcome"]])
def test_rs_row_names_are_left_out_with_a_note(keep, caplog):
    assert contents(load(CASES / "row_names.csv", "site", keep=keep)) == DOSES
    assert "row_names.csv: left out column 1, which has no name" in caplog.text


@pytest.mark.parametrize("save", ["to_csv", "to_excel", "to_parquet"])
@pytest.mark.parametrize("index", [[0, 1, 0, 1], list("wxyz"), [[1, 1, 2, 2], [1, 2, 1, 2]]])
def test_pandas_index_is_left_out(save, index, tmp_path):
    getattr(FRAME.set_index([*np.atleast_2d(index)]), save)(tmp_path / "t.xlsx")
    assert contents(load(tmp_path / "t.xlsx", "site")) == DOSES


@pytest.mark.parametrize("column", ["dose", "outcome"])
def test_an_index_and_one_column(column, tmp_path):
    FRAME[[column]].to_csv(tmp_path / "t.csv")
    assert contents(load(tmp_path / "t.csv"))[1] == {column: DOSES[1][column]}


@pytest.mark.parametrize("options", [{"keep": ["y"]}, {"drop": ["x"]}])
def test_a_column_that_is_not_read_is_no_reason_to_refuse(options, tmp_path):
    frame = pd.DataFrame([[[1], "?!", 7, 5]], columns=["x", "x", "", "y"])
    for source in frame, write(tmp_path / "t.csv", "x,x,,y\n1,$2,7,5\n"):
        assert contents(load(source, **options))[1] == {"y": [5]}


@pytest.mark.parametrize(
    ("name", "client"), [("lung", "inst"), ("cgd", "center"), ("maths", "school")]
)
def test_rs_own_data_sets(name, client):
    path = public_data(f"studies/{name}.csv")
    frame = pd.read_csv(path, dtype={client: str})
    frame = frame.sort_values(client, kind="stable")
    data = load(path, client, dtypes="float64")
    pd.testing.assert_frame_equal(
        pd.DataFrame({name: data.column(name) for name in data.schema.columns}),
        frame.drop(columns=client).reset_index(drop=True),
        check_dtype=False,
        rtol=1e-14,
    )


def test_a_client_called_na_gets_a_note(tmp_path, caplog):
    assert load(write(tmp_path / "t.csv", "c,x\nEU,1\nNA,2\n"), "c").client_ids == ["EU", "NA"]
    assert "line 3: took 'NA' for a client's name" in caplog.text


STRAYS = {
    (CASES / "totals.csv").read_text(): "line 10, column 'site': 'Total' marks a row of totals",
    "site;dose;cost\na;x;1.000\nb;y;2.000,5\nSum;;3.000,5\n": "marks a row of totals",
    ",site,dose\n0,a,1\n1,b,2\nTotal,ab,3\n": "line 4.* marks a row of totals",
    "site,dose,cost\n,,USD\na,1,10\nb,2,20\n": "line 2, column 'cost': 'USD' .* a unit",
    "dose,kg,cost\nlevel,kg,USD\nlow,1,10\nlow,2,20\n": "line 2, column 'kg': .* a unit",
    "site,dose,cost\na,1,10\nb,2,20\nSource: ward book,,\n": "line 4.* looks like a note",
    "site,dose\na,low\nsite,dose\nb,high\n": "line 3: the header is repeated",
}


@pytest.mark.parametrize("keep", [None, ["dose"]])
@pytest.mark.parametrize("text", STRAYS)
def test_a_stray_row_is_refused_whichever_columns_are_kept(text, keep, tmp_path):
    with pytest.raises(fw.FedweaveError, match=STRAYS[text]):
        load(write(tmp_path / "t.csv", text), keep=keep)


def test_totals_in_a_long_parquet_file_are_found_in_columns_that_are_not_kept(tmp_path):
    rows = 400_000
    table = {"site": ["a"] * rows + ["Total"], "dose": [0] * (rows + 1), "n": [1] * rows + [rows]}
    pq.write_table(pa.table(table), tmp_path / "t.parquet")
    with pytest.raises(fw.FedweaveError, match=f"row {rows + 1}, column 'site'"):
        load(tmp_path / "t.parquet", keep=["dose"])


def test_a_first_record_with_words_is_not_taken_for_units(tmp_path):
    path = write(tmp_path / "t.csv", "name,x,y\nAnn,unknown,unknown\nBo,1,2\n")
    data = load(path, schema={"x": {"missing": ["unknown"]}}, drop=["y"])
    assert contents(data)[1] == {"name": ["Ann", "Bo"], "x": [None, 1]}
    assert contents(load(path, schema={"x": "category", "y": "category"}))[1]["y"] == [
        "unknown",
        "2",
    ]


@pytest.mark.parametrize(
    "text",
    [
        (CASES / "ditto.csv").read_text(),
        'x;w\n1;a\n2;"\n3;"\n',
        'w,x\na,1\n",2\nb,3\n",4\n',
        'w\na\n"\n"\n',
        'name,w,x\nBo,a,1\n"Lee, Ann",",2\nBo,",3\n',
        'w,name\na,Bo\n",Bo\n","Lee, Ann"\n',
        'c,w,x\na,a,1\nb,",2\n \nb,a,3,\nb,",4\n',
    ],
)
def test_ditto_marks_are_refused(text, tmp_path):
    with pytest.raises(fw.FedweaveError, match=r"line 3: .* whole rows.*as above"):
        load(write(tmp_path / "t.csv", text))


def test_a_quoted_cell_that_may_hold_rows_gets_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="line 2: .* whole rows, down to line 3"):
        load(write(tmp_path / "t.csv", 'c,size,x\na,"big,1\nb,12",2\n'))
    with pytest.warns(UserWarning, match="line 2: .* whole rows, down to line 4"):
        load(write(tmp_path / "t.csv", 'c,name,x\na,"Lee, Ann,1\nb,Bo,2\nb,"Al",3\n'))
    data = load(write(tmp_path / "t.csv", 'note\n"\nwell"\nill\n'))
    assert contents(data)[1]["note"] == ["well", "ill"]
    data = load(write(tmp_path / "t.csv", 'c,address,x\na,"1 High St,\nLeeds",2\n'))
    assert contents(data)[1]["address"] == ["1 High St,\nLeeds"]


@pytest.mark.parametrize("level", [0, 9])
def test_a_damaged_gzip_file_is_called_that(level, tmp_path):
    rng = random.Random(0)
    text = "c,x\n" + "".join(f"a,{rng.random()}\n" for _ in range(40_000))
    whole = gzip.compress(text.encode(), level)
    assert len(whole) > 256 << 10
    for at in rng.sample(range(10, len(whole)), 5):
        for broken in whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]:
            with pytest.raises(fw.FedweaveError, match=r"t\.csv\.gz is damaged"):
                load(write(tmp_path / "t.csv.gz", broken), "c")


@pytest.mark.parametrize("row", ['a,  "x,y",1\n', 'a,"x,y",1,\n', 'a,"x,y",1,,\r\n', 'a,"x,"y,1\n'])
def test_a_files_size_changes_nothing(row, tmp_path):
    for rows in 2, 40_000:
        data = load(write(tmp_path / "t.csv", "c,w,n\n" + row * rows), "c")
        assert contents(data)[1] == {"w": ["x,y"] * rows, "n": [1] * rows}


@pytest.mark.parametrize("encoding", [None, "cp1252"])
@pytest.mark.parametrize(
    "content",
    [
        random.Random(0).randbytes(3000),
        b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\1\0\0\0\1\x08\2\0\0\0",
        gzip.compress(b"X\n\0\0\0\3\0\4\3\1\0\3\5\0\0\0\0\5UTF-8"),  # R's .rds
    ],
    ids=["random", "png", "rds"],
)
def test_a_binary_file_is_called_binary(content, encoding, tmp_path):
    with pytest.raises(fw.FedweaveError, match="is a binary file"):
        load(write(tmp_path / "t.csv", content), encoding=encoding)


def test_text_with_odd_bytes_is_not_called_binary(tmp_path):
    path = write(
        tmp_path / "t.txt", "c\1x\n".encode("utf-16") + ("a\0011\n" * 9).encode("utf-16-le")
    )
    with pytest.raises(fw.FedweaveError, match="not UTF-8"):
        load(path)
    assert load(path, "c", encoding="utf-16", separator="\1").sizes.tolist() == [9]


def test_a_duration_is_days_in_every_source(tmp_path):
    stays = [datetime.timedelta(hours=36), None, datetime.timedelta(days=40, hours=6)]
    frame = pd.DataFrame({"c": list("aaa"), "stay": stays})
    frame.to_parquet(tmp_path / "pandas.parquet")
    table = pa.table({"c": list("aaa"), "stay": pa.array(stays, pa.duration("ms"))})
    pq.write_table(table, tmp_path / "arrow.parquet")
    workbook(tmp_path / "t.xlsx", A=[["c", "stay"], *(["a", stay] for stay in stays)])
    for source in frame, frame.astype(object), table, *tmp_path.iterdir():
        assert contents(load(source, "c"))[1] == {"stay": [1.5, None, 40.25]}


@pytest.mark.parametrize(
    ("column", "values"),
    [
        (np.float32([1.1, 2.125]), [1.1, 2.125]),
        ([12345678901.0, 1e-7], [12345678901, 1e-7]),
        ([Decimal("1.250"), None], [1.25, None]),
        ([1.125, "2"], [1.125, 2]),
        ([2**70, pd.NA], [2.0**70, None]),
        (pd.array([True, None]), ["true", ""]),
        (pd.Categorical([1.125, None]), [1.125, None]),
        (pd.to_datetime(["1970-01-02 14:00+02:00", None]), [1.5, None]),
        ([datetime.date(1970, 1, 1), datetime.datetime(1970, 1, 2, 12)], [0, 1.5]),
        (pd.cut([1, 4], [0, 2, 3]), ["(0, 2]", ""]),
        (pd.arrays.SparseArray([0, 2.125]), [0, 2.125]),
        ([None, None], [None, None]),
    ],
)
def test_a_frames_types(column, values):
    frame = pd.DataFrame({"x": column, "comma": ["0,5", "1"]})
    assert contents(load(frame, dtypes="float64"))[1]["x"] == values


def test_a_formula_with_no_stored_value_is_refused_where_it_is_read(tmp_path):
    path = workbook(tmp_path / "t.xlsx", A=[["c", "x", "y"], ["a", 1, 2], ["a", 2, "=B3*2"]])
    with pytest.raises(fw.FedweaveError, match="line 3: the column 'y' holds a formula with no"):
        load(path, "c")
    assert contents(load(path, "c", drop=["y"]))[1] == {"x": [1, 2]}


@pytest.mark.parametrize(
    ("stored", "value"), [(b"><f>1</f><v>4</v>", 4), (b' t="str"><f>1</f><v></v>', None)]
)
def test_a_formula_gives_its_stored_value(stored, value, tmp_path):
    path = workbook(tmp_path / "t.xlsx", A=[["c", "y"], ["a", 2], ["a", "=1"]])
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(tmp_path / "saved.xlsx", "w") as new:
        for name in old.namelist():
            new.writestr(name, re.sub(b"><f>1</f><v ?(/>|></v>)", stored, old.read(name)))
    assert contents(load(tmp_path / "saved.xlsx", "c"))[1] == {"y": [2, value]}


@pytest.mark.parametrize("cell", ["Z1048576", "XFD1048576"])
def test_a_cell_far_from_the_table_is_refused_before_the_sheet_is_read(cell, tmp_path):
    book = openpyxl.load_workbook(workbook(tmp_path / "t.xlsx", A=[["c", "x"], ["a", 1]]))
    book["A"][cell].number_format = "0.0"
    book.save(tmp_path / "styled.xlsx")
    assert contents(load(tmp_path / "styled.xlsx", "c")) == (["a"], {"x": [1]})
    book["A"][cell] = " "
    book.save(tmp_path / "t.xlsx")
    with pytest.raises(fw.FedweaveError, match="its 5 cells reach row 1,048,576"):
        load(tmp_path / "t.xlsx", "c")


def test_statas_value_labels():
    assert contents(load(CASES / "trial.dta", "site")) == (
        ["1", "1", "2", "2"],
        {"arm": ["placebo", "drug", "drug", "placebo"], "age": [54, None, 61, 47]},
    )
    codes = load(CASES / "trial.dta", "site", schema={"arm": "number"})
    assert contents(codes)[1]["arm"] == [1, 0, 0, 1]


@pytest.mark.parametrize("format_", ["dta", "sav", "por", "xport", "sas7bdat"])
def test_statistical_formats_under_any_name(format_, tmp_path):
    save = getattr(pyreadstat, f"write_{format_}")
    frame = FRAME.assign(seen=datetime.date(2024, 1, 15), gap=[1.125, None, 2, 3])
    save(frame.rename(columns=str.upper), tmp_path / "export")
    extra = {"seen": [19737] * 4, "gap": [1.125, None, 2, 3]}
    data = load(tmp_path / "export", "site", keep=["dose", "outcome", "seen", "gap"])
    assert contents(data) == (DOSES[0], DOSES[1] | extra)
    for end in [600, -85] if format_ == "xport" else [600]:
        with pytest.raises(fw.FedweaveError, match="damaged"):
            load(write(tmp_path / "cut", (tmp_path / "export").read_bytes()[:end]))


def test_spss_missing_codes_and_labels_for_only_some_values(tmp_path, caplog):
    columns = {"age": [40, -9, 995], "kids": [0, 3, 9], "pain": [1, 2, 5], "ward": list("ab?")}
    labels = {
        "age": {-9: "refused"},
        "kids": {0: "0", 3: "3+", 9: "?!"},
        "pain": {1: "no", 5: "bad"},
    }
    missing = {"age": [-9, {"lo": 990, "hi": 999}], "kids": [9], "ward": ["b"]}
    path = tmp_path / "t.sav"
    pyreadstat.write_sav(
        pd.DataFrame(columns), path, variable_value_labels=labels, missing_ranges=missing
    )
    assert contents(load(path))[1] == {
        "age": [40, None, None],
        "kids": ["0", "3+", ""],
        "pain": [1, 2, 5],
        "ward": ["a", "", ""],
    }
    assert len(caplog.records) == 1
    assert "'pain' has labels for only some values ('1 = no', '5 = bad')" in caplog.text
    assert contents(load(path, schema={"pain": "category"}))[1]["pain"] == ["no", "2", "bad"]


def test_codes_with_one_label_stay_apart(tmp_path):
    labels = {"site": {1: "General", 2: "general", 3: "Mercy"}}
    frame = pd.DataFrame({"site": [1, 2, 3], "x": [4, 5, 6]})
    pyreadstat.write_sav(frame, tmp_path / "t.sav", variable_value_labels=labels)
    assert load(tmp_path / "t.sav", "site").client_ids == ["General (1)", "Mercy", "general (2)"]


def test_statas_lettered_missing_values_and_short_floats(tmp_path):
    frame = pd.DataFrame({"x": [1.5, "a"]}, dtype=object)
    pyreadstat.write_dta(frame, tmp_path / "a.dta", missing_user_values={"x": ["a"]})
    pd.DataFrame({"x": np.float32([1.1, np.nan])}).to_stata(tmp_path / "b.dta", write_index=False)
    assert contents(load(tmp_path, dtypes="float64"))[1] == {"x": [1.5, None, 1.1, None]}


@pytest.mark.parametrize("name", ["ARM.", "arm8."])
def test_sas_labels_come_from_the_catalog_beside_the_data(name, tmp_path):
    """The catalog was written with ReadStat's C library. It has ARM: 0 = drug, 1 = placebo."""
    catalog = gzip.decompress((CASES / "formats.sas7bcat.gz").read_bytes())
    write(tmp_path / "formats.sas7bcat", catalog)
    frame = pd.DataFrame({"arm": [0, 1], "x": pd.Series([1.5, "A"], dtype=object)})
    options = {"variable_format": {"arm": name}, "missing_user_values": {"x": ["A"]}}
    pyreadstat.write_sas7bdat(frame, tmp_path / "trial.sas7bdat", **options)
    assert contents(load(tmp_path))[1] == {"arm": ["drug", "placebo"], "x": [1.5, None]}


@pytest.mark.parametrize(("format_", "shown"), [("sav", "DTIME12"), ("sas7bdat", "TIME8.")])
def test_a_time_in_spss_or_sas_may_be_longer_than_a_day(format_, shown, tmp_path):
    frame = pd.DataFrame({"stay": [36 * 3600, None, 6 * 3600]})
    getattr(pyreadstat, f"write_{format_}")(frame, tmp_path / "t", variable_format={"stay": shown})
    assert contents(load(tmp_path / "t"))[1] == {"stay": [1.5, None, 0.25]}


def test_sparks_timestamps_reach_the_year_9999(tmp_path):
    table = pa.table({"until": [datetime.datetime(9999, 12, 31)]})
    pq.write_table(table, tmp_path / "t.parquet", use_deprecated_int96_timestamps=True)
    assert contents(load(tmp_path / "t.parquet"))[1] == {"until": [2932896]}


@pytest.fixture
def partitioned(tmp_path):
    table = {"site": ["St Anne/Süd=1%", "007", "007"], "year": [2023, 2024, None], "x": [1, 2, 3]}
    pq.write_to_dataset(pa.table(table), tmp_path, ["site", "year"])
    for stray in ["_SUCCESS", "site=007/_SUCCESS", "site=007/year=2024/.part-0.parquet.crc"]:
        write(tmp_path / stray, "")
    write(tmp_path / "_temporary/part-9.parquet", "PAR1")
    return tmp_path


def test_a_partition_is_the_client_or_a_column(partitioned):
    sites, rest = ["007", "007", "St Anne/Süd=1%"], {"x": [2, 3, 1], "year": [2024, None, 2023]}
    assert contents(load(partitioned, "site")) == (sites, rest)
    assert contents(load(partitioned, schema={"site": "category"})) == (
        sites,
        rest | {"site": sites},
    )
    assert contents(load(partitioned, "x", keep=["year"])) == (
        ["1", "2", "3"],
        {"year": [2023, 2024, None]},
    )
    with pytest.raises(fw.FedweaveError, match=r"year=__HIVE.*row 1, column 'year'.* no client"):
        load(partitioned, "year")


def test_a_partitions_key_may_be_in_its_files_too(tmp_path):
    for site, rows in FRAME.groupby("site"):
        (tmp_path / f"site={site}").mkdir()
        rows[:1].to_parquet(tmp_path / f"site={site}/part-0.parquet")
        rows[1:].drop(columns="site").to_csv(tmp_path / f"site={site}/part-1.csv")
    assert contents(load(tmp_path, "site")) == DOSES


def test_a_partition_gives_its_subfolders_but_not_unfinished_copies(partitioned):
    for name, x in [("batch 2/a", 4), ("_temporary/a", 5), ("_a", 6)]:
        (path := partitioned / f"site=b/year=2024/{name}.parquet").parent.mkdir(0o700, True, True)
        pq.write_table(pa.table({"x": [x]}), path)
    assert load(partitioned, "site")["b"]["x"].tolist() == [4]


@pytest.mark.parametrize("folder", ["year=2024/site=b", "site=__HIVE_DEFAULT_PARTITION__/year=1"])
def test_a_partition_that_names_no_client_is_refused(partitioned, folder):
    (partitioned / folder).mkdir(parents=True)
    pq.write_table(pa.table({"x": [4]}), partitioned / folder / "a.parquet")
    with pytest.raises(fw.FedweaveError, match=r"a\.parquet .* names its 'site'"):
        load(partitioned)


def test_folders_that_are_not_plainly_partitioned(partitioned, caplog):
    write(partitioned / "summary.csv", "n\n3\n")
    assert load(partitioned).client_ids == ["summary"]
    assert "not the partitions" in caplog.text
    (partitioned / "_delta_log").mkdir()
    with pytest.raises(fw.FedweaveError, match="is a Delta table"):
        load(partitioned)
