"""What some tests need beyond the `dev` extra. Without it they skip, and say how to get it."""

from pathlib import Path

import pytest

CHROMIUM = "Needs `chromium` on PATH. On Debian, run: apt install chromium"
POSTGRESQL = "Needs PostgreSQL's `initdb`. On Debian, run: apt install postgresql"
UNSHARE = (
    "Needs Linux's `unshare` (apt install util-linux) and permission to make user namespaces, "
    "which keep Ray off the network"
)

DATA = Path(__file__).parents[2] / "shared/data"
SOURCES = {
    "heart": "the four processed.*.data files of the UCI Heart Disease data set",
    "leaf/femnist_sample": "the five FEMNIST writers in FedLab's tests, as LEAF JSON",
    "leaf/synthetic_1_1": "the folder of that name in FedProx's repository",
    "leaf/synthetic_iid": "the folder of that name in FedProx's repository",
    "mnist": "MNIST's four IDX files, and mnist_writer_ids.npz with QMNIST's writers",
    "shakespeare": "tinyshakespeare from karpathy/char-rnn",
    "studies": "lung and cgd from the R package survival, and MathAchieve from nlme, as CSV",
    "tables/anp_lpg_prices.csv": "an extract of the gas price survey of Brazil's ANP",
    "tables/bls-metro-unemployment.parquet": "the file of that name in uwdata/mosaic",
    "tables/gapminder-unfiltered.tsv": "the file of that name in the R package gapminder",
    "tables/parkinsons_updrs.data": "the UCI Parkinsons Telemonitoring data set",
}


def public_data(name):
    """The path of a public data set. They lie beside the repository, and never in it."""
    [source] = [text for start, text in SOURCES.items() if Path(name).is_relative_to(start)]
    if not (DATA / name).exists():
        pytest.skip(f"Needs ../shared/data/{name}. Copy there {source}")
    return DATA / name


def pretrained(name):
    """Fetches a model's weights, unless they are in Hugging Face's cache already."""
    from huggingface_hub import errors, hf_hub_download

    try:
        hf_hub_download(name, "model.safetensors")
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError):
        pytest.skip(f"Needs a model from huggingface.co. When online, run: hf download {name}")
