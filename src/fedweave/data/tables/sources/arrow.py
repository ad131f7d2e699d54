"""Reads Parquet files, Arrow tables and data frames, spelling whole columns as `spelled` would."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fedweave.data.paths import reading
from fedweave.data.tables.blocks import BLOCK_ROWS, Begin, Blocks, CellBlock, Outline
from fedweave.data.tables.spellings import NESTED, spelled
from fedweave.errors import FedweaveTypeError
from fedweave.names import printable, tidy

_CELLS = 1 << 19  # in a block


def read_parquet(path: Path, begin: Begin) -> Blocks:
    with reading(path, "Parquet", pa.ArrowException, ValueError), path.open("rb") as source:
        # In nanoseconds, Spark's 9999-12-31 would wrap around to 1816.
        file = pq.ParquetFile(source, coerce_int96_timestamp_unit="us")
        # pandas stores its row numbers under such names.
        names = [re.sub("^__index_level_.*", "", tidy(name)) for name in file.schema_arrow.names]
        wanted, start = begin(Outline(printable(path), names)), 0
        for batch in file.iter_batches(max(_CELLS // len(names), BLOCK_ROWS)):
            yield from _blocks(batch.columns, wanted, start, file.metadata.num_rows)
            start += len(batch)


def read_frame(frame: Any, begin: Begin) -> Blocks:
    if any(getattr(getattr(frame, "index", None), "names", ())):
        frame = frame.reset_index(allow_duplicates=True)
    if hasattr(frame, "iloc") and frame.ndim == 2:
        names, columns = frame.columns, [column.array for _, column in frame.items()]
    elif hasattr(frame, "columns") and hasattr(frame, "__arrow_c_stream__"):
        names, columns = (frame := pa.table(frame)).column_names, frame.columns
    else:
        raise FedweaveTypeError(
            "Expected a path, a pandas data frame or an Arrow table, found "
            f"{type(frame).__name__}. For arrays, use ClientData.from_arrays."
        )
    wanted = begin(Outline("The table", [tidy(str(name)) for name in names]))
    for start in range(0, len(frame), step := max(_CELLS // len(names), BLOCK_ROWS)):
        yield from _blocks([c[start : start + step] for c in columns], wanted, start, len(frame))


def _blocks(columns: Sequence[Any], wanted: Collection[int], start: int, rows: int) -> Blocks:
    if lines := range(start + 1, start + len(columns[0]) + 1):
        read = range(len(columns)) if start == 0 or rows in lines else wanted
        yield CellBlock(lines, {k: _texts(columns[k]) for k in read})


def _texts(column: Any) -> list[str]:
    if not isinstance(column, pa.Array | pa.ChunkedArray):
        # Arrow would give Python objects the type of the first, and so cut a time off a date.
        if column.dtype.kind not in "biufmM" or "Sparse" in str(column.dtype):
            return list(map(spelled, np.where(column.isna(), None, column.astype(object))))
        column = pa.array(column, from_pandas=True)
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    kind = re.split(r"[^a-z_]", str(column.type))[0]
    if kind == "duration":
        return _floats(pc.divide(column, pa.scalar(86400, pa.duration("s"))))
    if pa.types.is_floating(column.type):  # Through text, a float32's 1.1 is not 1.100000023841858.
        return _floats(column if kind == "double" else column.cast(pa.string()).cast(pa.float64()))
    if column.type == pa.uuid() or kind in ("decimal", "time"):
        return list(map(spelled, column.to_pylist()))
    if pa.types.is_nested(column.type) or re.search("binary|extension|interval", kind):
        return [NESTED] * len(column)
    if kind == "timestamp":
        utc = pc.round_temporal(column.cast(pa.timestamp(column.type.unit)), unit="microsecond")
        column = pc.replace_substring_regex(utc.cast(pa.string()), r"\.0+$|(\.\d+?)0*$", r"\1")
    return column.cast(pa.large_string()).fill_null("").to_numpy(zero_copy_only=False).tolist()


def _floats(column: Any) -> list[str]:
    values = column.to_numpy(zero_copy_only=False)
    text = msgspec.json.encode(values.tolist()).decode()[1:-1] + ","
    text = re.sub(r",(?<=\.\d{3},)", "0,", text.replace(".0,", ",").replace("null", ""))
    cells, size = text.split(",")[:-1], np.abs(values)
    for k in np.flatnonzero((size >= 1e16) | ((size > 0) & (size < 1e-4))):  # with an exponent
        cells[k] = spelled(values[k])
    return cells
