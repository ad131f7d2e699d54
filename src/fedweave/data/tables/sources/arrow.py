"""Reads Parquet files, Arrow tables and data frames, spelling whole columns as `spelled` would."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import msgspec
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
    with reading(path, "Parquet", pa.ArrowException, ValueError), pq.ParquetFile(path) as file:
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


def _texts(given: Any) -> list[str]:
    try:
        column = given if hasattr(given, "null_count") else pa.array(given, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # Python objects of several types
        return ["" if gap else spelled(cell) for cell, gap in zip(given, given.isna(), strict=True)]
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    kind = re.split(r"[^a-z_]", str(column.type))[0]
    if kind == "duration":
        column = pc.divide(column, pa.scalar(86400, pa.duration("s")))
    elif kind == "timestamp":  # in UTC
        column = column.cast(pa.timestamp("us"), safe=False)
    elif column.type == pa.uuid() or kind in ("decimal", "time"):
        return list(map(spelled, column.to_pylist()))
    elif pa.types.is_nested(column.type) or re.search("binary|extension|interval", kind):
        return [NESTED] * len(column)
    if kind in ("float", "halffloat"):  # so that 1.1 is not 1.100000023841858
        column = column.cast(pa.string()).cast(pa.float64())
    if column.type == pa.float64() and not pc.any(pc.is_inf(column)).as_py():
        text = msgspec.json.encode(column.to_numpy(zero_copy_only=False).tolist()).decode()
        text = f"{text[1:-1]},".replace(".0,", ",").replace("null", "")
        return re.sub(r",(?<=\.\d{3},)", "0,", text).split(",")[:-1]
    text = column.cast(pa.large_string()).fill_null("")
    text = pc.replace_substring(text, ".000000", "") if kind == "timestamp" else text
    return text.to_numpy(zero_copy_only=False).tolist()
