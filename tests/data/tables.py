"""What the tests of the table readers share."""

import math
from pathlib import Path

import openpyxl

CASES = Path(__file__).with_name("cases")


def write(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return path


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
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
