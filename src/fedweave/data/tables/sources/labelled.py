"""Reads the files of Stata, SPSS and SAS, which keep labels and missing codes beside the values."""

import re
from pathlib import Path

import numpy as np

from fedweave import extras
from fedweave.data.paths import entries, reading
from fedweave.data.tables.blocks import Begin, Blocks, Hints, Outline, note, typed_blocks
from fedweave.data.tables.spellings import spelled
from fedweave.names import folded, listed, printable, quoted, tidy

_STARTS = {
    "dta": rb"<stata_dta>|[\x68-\x73][\x01\x02]\x01",
    "sav": rb"\$FL[23]",
    "por": rb".{40}ASCII SPSS PORT FILE",
    "sas7bdat": rb"\0{12}\xc2\xea\x81\x60",
    "xport": rb"HEADER RECORD\*{7}LIB",
}


def format_of(start: bytes) -> str | None:
    return next((name for name, pattern in _STARTS.items() if re.match(pattern, start, re.S)), None)


def read(path: Path, format_: str, hints: Hints, begin: Begin) -> Blocks:
    """A column gives its labels if every value has one, unless the schema says its kind."""
    readstat, where = extras.require("pyreadstat", f"Reading {printable(path)}"), printable(path)
    options = {"encoding": hints.encoding} if format_ != "por" else {}
    damage = readstat.ReadstatError, readstat.PyreadstatError, ValueError, OverflowError
    with reading(path, "a Stata, SPSS or SAS file", *damage):
        columns, about = getattr(readstat, f"read_{format_}")(path, output_format="dict", **options)
        sets = dict(about.value_labels)
        for file in entries(path.parent) if format_ in ("sas7bdat", "xport") else ():
            if file.name.lower() in ("formats.sas7bcat", f"{path.stem.lower()}.sas7bcat"):
                sets |= readstat.read_sas7bcat(file, **options)[1].value_labels
    labelled, notes = [], {}
    kinds = {name: column.kind for name, column in hints.declared().items()}
    for k, (name, values) in enumerate(columns.items()):
        labels, kind = sets.get(about.variable_to_label.get(name), {}), kinds.get(folded(name))
        present = set(filter(spelled, values)) if labels and not kind else set()
        if labels and (kind == "category" or (present and present <= labels.keys())):
            columns[name] = [labels.get(value, value) for value in values]
            labelled.append(tidy(name))
            continue
        if some := [f"{spelled(value)} = {labels[value]}" for value in labels if value in present]:
            notes[k] = f"{quoted(name)} has labels for only some values ({listed(some, 6)})"
        if about.readstat_variable_types[name] == "float":  # Its 1.1 is not 1.100000023841858.
            columns[name] = [value and float(str(np.float32(value))) for value in values]
    for k in notes.keys() & begin(Outline(where, list(map(tidy, columns)), labelled=labelled)):
        note(f"{where}: {notes[k]}, so none is used. If one means missing, declare that.")
    return typed_blocks(enumerate(zip(*columns.values(), strict=True), 1))
