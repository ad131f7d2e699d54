"""Clients' data, and the batches and cohorts that computations take."""

from fedweave.data import partitioners, samplers
from fedweave.data.client_data import ClientData
from fedweave.data.formats.detection import splits_of
from fedweave.data.loader import load
from fedweave.data.schema import Column, Schema
from fedweave.data.splits import split_clients, split_rows

__all__ = [
    "ClientData",
    "Column",
    "Schema",
    "load",
    "partitioners",
    "samplers",
    "split_clients",
    "split_rows",
    "splits_of",
]
