"""What the tests of the table readers share."""

import math


def write(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return path


def contents(data):
    """The owner of each row, and each column, with None for NaN."""
    owners = [name for name, size in zip(data, data.sizes, strict=True) for _ in range(size)]
    return owners, {
        name: [
            None if isinstance(v, float) and math.isnan(v) else v
            for v in data.column(name).tolist()
        ]
        for name in data.schema.columns
    }
