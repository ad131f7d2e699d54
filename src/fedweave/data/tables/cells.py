"""Every cell of a table as text, in DuckDB, which spills to disk past a memory limit.

Rows are numbered from 0 in the order added, and column `k` is called `ck`. No text of the user's
is ever part of a query: paths and separators are parameters, and columns go by position.
"""

import contextlib
import glob
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import numpy as np

from fedweave.data.tables.dates import TIMESTAMP
from fedweave.data.tables.spellings import ALIKE
from fedweave.errors import FedweaveRuntimeError, FedweaveValueError
from fedweave.files import writing_temporary_files
from fedweave.names import printable
from fedweave.types import Array

MEMORY_LIMIT = 512 << 20
_THREADS = 4  # each needs buffers of its own, under the one limit

# The cells that DuckDB converts by itself: numbers under each mark, and ISO timestamps.
_PLAIN = {
    ".": "try_cast(@ AS DOUBLE)",
    ",": "CASE WHEN NOT contains(@, '.') THEN try_cast(replace(@, ',', '.') AS DOUBLE) END",
    "date": f"CASE WHEN regexp_full_match(@, '{TIMESTAMP}') "
    "THEN epoch(try_cast(@ AS TIMESTAMP)) / 86400 END",
}
# What `spellings.spelled` does to a float.
_SPELLED = """CASE WHEN @ LIKE '%nan' THEN NULL WHEN @ LIKE '%.___' THEN @ || '0'
    WHEN @ LIKE '%.0' THEN @[:-3] ELSE @ END"""
_ALIKE = " ".join(
    f"WHEN regexp_full_match(@, '{pattern}') THEN '{example}'"
    for example, pattern in {**ALIKE, "2000-01-01 00:00:00": TIMESTAMP}.items()
)


class Spelling(NamedTuple):
    text: str
    cells: int
    row: int  # the first that has it


class Cells:
    def __init__(self, database: duckdb.DuckDBPyConnection, folder: Path) -> None:
        self._database, self.folder, self.rows = database, folder, 0

    def create(self, width: int) -> None:
        self._database.execute(f"CREATE TABLE cells ({_each('c{} VARCHAR', range(width))})")

    def add_text(
        self, path: Path, width: int, columns: Sequence[int], empty_rows: bool, **options: Any
    ) -> bool:
        """Adds these columns of a strictly regular file. If it is not, adds nothing."""
        options |= {"columns": {f"c{k}": "VARCHAR" for k in range(width)}}
        filled = " OR ".join(rf"regexp_matches(c{k}, '\S')" for k in range(width))
        query = f"""
            SELECT {_each("c{}", columns)} FROM read_csv(
                $path, {_each("{0} = ${0}", options)}, auto_detect = false, header = false,
                quote = '"', escape = '"', strict_mode = true, hive_partitioning = false
            ) WHERE {"true" if empty_rows else filled}"""
        try:
            self._add(query, options | {"path": _literal(path)})
        except (duckdb.InvalidInputException, duckdb.ConversionException):
            if empty_rows:
                raise
            return False
        return True

    def open_typed(self, source: Any, where: str) -> dict[str, Any]:
        """Makes a Parquet file or a data frame what `add_typed` reads. Gives its columns' types."""
        with _unreadable(where):
            if isinstance(source, Path):
                source = self._database.read_parquet(_literal(source), hive_partitioning=False)
            self._database.register("typed", source)
            described = self._database.execute("FROM typed LIMIT 0").description
        return {name: type_ for name, type_, *_ in described}

    def add_typed(self, columns: Sequence[int], types: Sequence[Any], where: str) -> None:
        def as_text(k: int) -> str:
            through = "::TIMESTAMP" if "timestamp" in types[k].id else ""
            return f"#{k + 1}{through}::VARCHAR AS c{k}"

        def spelled(k: int) -> str:
            fraction = types[k].id in ("float", "double", "decimal")
            return (_SPELLED if fraction else "@").replace("@", f"c{k}")

        texts = f"SELECT {', '.join(map(as_text, columns))} FROM typed"
        with _unreadable(where):
            self._add(f"SELECT {', '.join(map(spelled, columns))} FROM ({texts})", {})

    def survey(self, column: int) -> list[Spelling]:
        """The spellings in order of appearance, with one example for each kind of plain number."""
        return self._spellings(column, f"CASE {_ALIKE} ELSE coalesce(@, '') END", "true")

    def plain(self, column: int, style: str) -> Array:
        """The cells that are plain in this style, as float64. The others are not finite."""
        query = f"SELECT coalesce({_PLAIN[style]}, 'nan') AS value FROM cells"
        return self._database.execute(query.replace("@", f"c{column}")).fetchnumpy()["value"]

    def coded(self, column: int, style: str | None = None) -> tuple[list[Spelling], Array]:
        """The spellings that are not plain in `style`, and each row's among them, or else -1."""
        wanted = f"NOT coalesce(isfinite({_PLAIN[style]}), false)" if style else "true"
        spellings = self._spellings(column, "coalesce(@, '')", wanted)
        found = self._database.execute(f"""
            SELECT cells.rowid::INTEGER AS row, spellings.rowid::INTEGER AS code
            FROM cells JOIN spellings ON coalesce(c{column}, '') = text""").fetchnumpy()
        codes = np.full(self.rows, -1, np.int32)
        codes[found["row"]] = found["code"]
        return spellings, codes

    def row(self, row: int) -> list[str]:
        return self.rows_at([row])[row]

    def rows_at(self, rows: list[int]) -> dict[int, list[str]]:
        query = f"SELECT rowid, * FROM cells WHERE rowid IN ({_each('{:d}', [*rows] or [-1])})"
        found = self._database.execute(query).fetchall()
        return {row: [cell or "" for cell in cells] for row, *cells in found}

    def _spellings(self, column: int, text: str, wanted: str) -> list[Spelling]:
        query = f"""
            CREATE OR REPLACE TABLE spellings AS
            SELECT {text} AS text, count(*), min(rowid) FROM cells WHERE {wanted}
            GROUP BY 1 ORDER BY 3; FROM spellings"""
        found = self._database.execute(query.replace("@", f"c{column}")).fetchall()
        return list(map(Spelling._make, found))

    def _add(self, query: str, parameters: dict[str, Any]) -> None:
        [(added,)] = self._database.execute(f"INSERT INTO cells {query}", parameters).fetchall()
        self.rows += added


@contextlib.contextmanager
def scratch_cells() -> Iterator[Cells]:
    """Empty cells. Whatever they write to disk is deleted at the end."""
    with writing_temporary_files(), tempfile.TemporaryDirectory(prefix="fedweave-") as folder:
        config: Any = {
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "python_enable_replacements": False,
            "memory_limit": f"{MEMORY_LIMIT}B",
            "temp_directory": str(Path(folder, "spilled")),
        }
        with duckdb.connect(config=config) as database:
            database.execute("SET enable_progress_bar = false; SET TimeZone = 'UTC'")
            [(threads,)] = database.execute("SELECT current_setting('threads')").fetchall()
            database.execute(f"SET threads = {min(threads, _THREADS)}")
            try:
                yield Cells(database, Path(folder))
            except (duckdb.OutOfMemoryException, duckdb.IOException) as error:
                raise FedweaveRuntimeError(
                    f"There is no room to read the table: {_reason(error)} Leave columns out with "
                    "drop=, or point TMPDIR at a larger disk."
                ) from None


@contextlib.contextmanager
def _unreadable(where: str) -> Iterator[None]:
    try:
        yield
    except duckdb.OutOfMemoryException:
        raise
    except duckdb.Error as error:
        raise FedweaveValueError(f"Cannot read {where}: {_reason(error)}") from None


def _reason(error: Exception) -> str:
    return printable(str(error).partition("\n")[0]).rstrip(".") + "."


def _literal(path: Path) -> str:
    """DuckDB takes every path for a pattern, and some relative ones for addresses."""
    return glob.escape(str(path.absolute()))


def _each(template: str, items: Any) -> str:
    return ", ".join(map(template.format, items))
