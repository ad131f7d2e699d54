"""Which files of a folder are tables, and which reader takes each.

A reader gives `names`, and `rows()` of that many cells with the line on which each starts. Empty
rows are left out.
"""

import contextlib
import re
from pathlib import Path

from fedweave.data.paths import entries
from fedweave.data.tables.delimited import Delimited
from fedweave.data.tables.headers import Hints
from fedweave.data.tables.json_lines import JsonLines
from fedweave.data.tables.lines import first_bytes, lines_of
from fedweave.data.tables.workbooks import Workbook
from fedweave.errors import FedweaveValueError
from fedweave.names import printable, tidy

# Any other file is taken for a table, so that no client is left out in silence.
_NO_TABLE = re.compile(
    r"~\$.*|(readme|licen[cs]e|notes)(\..*)?"
    r"|.*\.(bak|db|docx?|html|ini|ipynb|jpe?g|log|md|names|pdf|png|py|toml|ya?ml|zip)",
    re.IGNORECASE,
)


def tables_in(folder: Path) -> list[Path]:
    """Beside other tables, a `.json` file is taken to describe them."""
    files = [p for p in entries(folder) if p.is_file() and not _NO_TABLE.fullmatch(p.name)]
    if not files:
        raise FedweaveValueError(f"{printable(folder)} holds no tables.")
    return [path for path in files if path.suffix.lower() != ".json"] or files


def client_of(path: Path) -> str:
    return tidy(_unzipped(path).stem)


def is_parquet(path: Path) -> bool:
    return first_bytes(path) == b"PAR1"


def open_table(path: Path, hints: Hints) -> Delimited | JsonLines | Workbook:
    """Tables come under any suffix, so their first bytes count too."""
    if first_bytes(path) in (b"PK\3\4", b"\xd0\xcf\x11\xe0"):
        return Workbook(path, hints)
    with contextlib.closing(lines_of(path, hints.encoding)) as lines:
        braced = re.match(r'\s*\{\s*"', next(filter(str.strip, lines), ""))
    if braced or _unzipped(path).suffix.lower() in (".json", ".jsonl", ".ndjson"):
        return JsonLines(path, hints)
    return Delimited(path, hints)


def _unzipped(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() == ".gz" else path
