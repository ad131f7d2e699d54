"""Writes small files in the published formats, and loads them."""

import contextlib
import sqlite3
import struct
from pathlib import Path

import fedweave as fw

ROOT = Path(__file__).parents[2]


def load(path, **options):
    return fw.data.load(path, **options)


def rows(data, name):
    return {client: data[client][name].tolist() for client in data}


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + varint(number >> 7)


def field(number, payload):
    return varint(number << 3 | 2) + varint(len(payload)) + payload


def example(features, packed=True):
    """A serialised tf.train.Example, from lists of bytes, floats or integers."""

    def feature(items):
        if any(isinstance(item, bytes) for item in items):
            return field(1, b"".join(field(1, item) for item in items))
        floats = any(isinstance(item, float) for item in items)
        encoded = [struct.pack("<f", item) if floats else varint(item) for item in items]
        tag = b"\x0d" if floats else b"\x08"
        body = field(1, b"".join(encoded)) if packed else b"".join(tag + item for item in encoded)
        return field(2 if floats else 3, body)

    entries = (field(1, k.encode()) + field(2, feature(v)) for k, v in features.items())
    return field(1, b"".join(field(1, entry) for entry in entries))


def write_sqlite(path, examples, script=""):
    """`examples` are (split, client, features or a blob)."""
    with contextlib.closing(sqlite3.connect(path)) as base, base:
        base.execute("CREATE TABLE examples (split_name, client_id, serialized_example_proto)")
        blobs = [(s, c, e if isinstance(e, bytes) else example(e)) for s, c, e in examples]
        base.executemany("INSERT INTO examples VALUES (?, ?, ?)", blobs)
        base.executescript(
            "CREATE TABLE client_metadata AS SELECT client_id, split_name, "
            f"count(*) AS num_examples FROM examples GROUP BY 1, 2; {script}"
        )
    return path
