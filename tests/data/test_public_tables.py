"""Real tables load with the clients and rows that their publishers state."""

import numpy as np
import pandas as pd
import pytest

import fedweave as fw
from fedweave.data import load
from tests.data.tables import contents
from tests.needs import public_data

HEART = "age,sex,cp,trestbps,chol,fbs,restecg,thalach,exang,oldpeak,slope,ca,thal,num".split(",")  # noqa: SIM905


@pytest.mark.parametrize(
    ("name", "client", "clients", "column", "reading"),
    [
        (
            "anp_lpg_prices.csv",
            "Estado - Sigla",
            27,
            "Valor de Venda",
            {"sep": ";", "decimal": ","},
        ),
        ("parkinsons_updrs.data", "subject#", 42, "Jitter(Abs)", {}),
        ("gapminder-unfiltered.tsv", "country", 187, "lifeExp", {"sep": "\t"}),
        ("bls-metro-unemployment.parquet", "division", 45, "unemployment", None),
    ],
)
def test_public_tables_agree_with_pandas(name, client, clients, column, reading):
    path = public_data(f"tables/{name}")
    frame = pd.read_parquet(path) if reading is None else pd.read_csv(path, **reading)
    frame = frame.astype({client: str}).sort_values(client, kind="stable")
    data = load(path, client)
    assert len(data) == clients
    assert contents(data)[0] == frame[client].tolist()
    assert np.array_equal(data.column(column), frame[column].astype("float32"))


def test_the_heart_hospitals():
    data = load(public_data("heart"), columns=HEART)
    assert data.client_ids[0] == "processed.cleveland"
    assert data.sizes.tolist() == [303, 294, 123, 200]
    assert {column.kind for column in data.schema.columns.values()} == {"number"}
    complete = ~np.isnan([data.column(name) for name in HEART[:10]]).any(0)
    assert complete.sum() == 740


def test_gas_prices_have_day_first_dates():
    path = public_data("tables/anp_lpg_prices.csv")
    frame = pd.read_csv(path, sep=";")
    days = pd.to_datetime(frame["Data da Coleta"], format="%d/%m/%Y").to_numpy("datetime64[D]")
    assert np.array_equal(load(path).column("Data da Coleta"), days.astype(int))


def test_shakespeares_speakers_differ_by_letter_case_only_if_declared():
    text = public_data("shakespeare/tinyshakespeare.txt").read_text()
    speeches = [speech.strip().partition("\n")[::2] for speech in text.strip().split("\n\n")]
    frame = pd.DataFrame(speeches, columns=["speaker", "speech"])
    with pytest.raises(fw.FedweaveError, match="may be the client"):
        load(frame, "speaker")
    data = load(frame, "speaker", schema={"speaker": "category"})
    assert (len(data), data.sizes.sum()) == (309, len(speeches))
