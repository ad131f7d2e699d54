"""Clients' data, and the batches and cohorts that computations take."""

from fedweave.data.client_data import ClientData

__all__ = ["ClientData"]
