"""Finds where a table starts among its first rows, and what its columns are called.

Titles and notes above the header are passed over. A row below it never is.
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from fedweave.data.tables import dates
from fedweave.data.tables.blocks import BLOCK_ROWS, Begin, Blocks, CellBlock, Hints, Outline
from fedweave.data.tables.spellings import NO_NUMBER, readings
from fedweave.errors import FedweaveValueError
from fedweave.names import folded, listed, tidy

HEAD_ROWS = 100  # among which the header is

Record = tuple[int, Sequence[str]]  # a row's line, and its cells


def below_header(
    records: Iterator[Record], outline: Outline, hints: Hints, begin: Begin, separator: str = ""
) -> Blocks:
    """Reads a grid of cells, without its empty rows. All may end in the same empty fields."""
    head = list(itertools.islice(records, HEAD_ROWS))
    k = _header_among(head, hints, outline.where) if head else None
    if k is None and not hints.columns:
        raise FedweaveValueError(f"{outline.where} is empty.")
    header, given = (None, hints.columns) if k is None else head[k]
    names = list(map(tidy, given))
    begin(outline._replace(names=names, header=header))
    needed, width = max((j + 1 for j, name in enumerate(names) if name), default=0), 0
    records = itertools.chain(head[0 if k is None else k + 1 :], records)
    while batch := list(itertools.islice(records, BLOCK_ROWS)):
        if not (batch := [r for r in batch if r[1] and (r[1][0].strip() or "".join(r[1]).strip())]):
            continue
        lines, rows = zip(*batch, strict=True)
        width = width or max(len(rows[0]), needed)
        regular = width <= len(names) and {*map(len, rows)} == {width}
        for line, cells in () if regular else batch:
            if len(cells) != width or any(map(tidy, cells[len(names) :])):
                found = f"{len(cells)} field{'s' * (len(cells) > 1)} ({listed(cells, 3)})"
                but = f"{f'line {header}' if header else 'columns='} names {needed} columns."
                if len(cells) < needed:
                    but += " Complete the row, or delete it."
                elif len(cells) < width:
                    but = f"the rows above have {width}. End all rows alike, with no empty extras."
                elif separator:
                    but += f" Put quotes around a value that holds {separator!r}."
                raise FedweaveValueError(f"{outline.where}, line {line}: found {found}, but {but}")
        if needed > 1 and given in rows:
            place = f"{outline.where}, line {lines[rows.index(given)]}"
            raise FedweaveValueError(f"{place}: the header is repeated here. Delete that row.")
        yield CellBlock(lines, dict(zip(range(len(names)), zip(*rows, strict=True), strict=False)))


def usual_width(rows: Sequence[Sequence[str]]) -> int:
    """The commonest number of fields. Lines of one field count only if they are all there is."""
    counts = Counter(len(row) for row in rows if len(row) > 1)
    return max(counts, key=lambda width: (counts[width], width), default=1)


def _header_among(head: Sequence[Record], hints: Hints, where: str) -> int | None:
    grid = [*(cells for _, cells in head), ()]
    filled = [sum(map(bool, map(tidy, cells))) for cells in grid]
    rows = [k for k, count in enumerate(filled) if count]
    if hints.columns or not rows:
        known = set(map(folded, hints.columns))
        return next((k for k in rows if 2 * len(known & {*map(folded, grid[k])}) > filled[k]), None)
    width = usual_width([grid[k] for k in rows])
    full = max(filled[k] for k in rows if len(grid[k]) == width)
    wanted = hints.expected()

    def is_expected(k: int) -> bool:
        return not wanted.isdisjoint(map(folded, grid[k]))

    def has_numbers(k: int) -> bool:
        return any(map(readings, grid[k]))

    def is_header(k: int) -> bool:
        if filled[k] >= full:
            return True
        fuller = next((j for j in rows if j > k and filled[j] >= full), k)
        # A title is one cell, but so is the header of row names and one column.
        is_title = filled[k] < 2 and not (full == len(grid[k]) == 2 and not grid[k][0])
        if is_title or not all(filled[k:fuller]):  # notes end at an empty row
            return False
        if is_expected(k + 1):  # it names groups of columns
            return False
        return 2 * filled[k] > full or is_expected(k) or has_numbers(k + 1)

    k = next(filter(is_header, rows))
    if wanted and not is_expected(k):  # notes may be as wide as a narrow table
        later = (j for j in rows if j > k and is_expected(j))
        k = next((j for j in later if not has_numbers(j) and has_numbers(j + 1)), k)
    if _is_data(grid[k], grid[k + 1 :]):
        raise FedweaveValueError(
            f"{where}, line {head[k][0]}: expected the columns' names, found the values "
            f"{listed(grid[k], 4)}. If there is no header, name the columns with "
            "columns=[...], or --columns A,B,... on the command line."
        )
    return k


def _is_data(cells: Sequence[str], below: Sequence[Sequence[str]]) -> bool:
    """Names may be years, or count the columns. Other numbers, and dates, are values."""
    texts = [tidy(cell) for cell in cells]
    numbers = [text for text in texts if readings(text)]
    if len(numbers) > 1 and all(text.isdecimal() for text in numbers):
        steps = {int(b) - int(a) for a, b in itertools.pairwise(numbers)}
        years = all(1800 < int(text) < 2200 for text in numbers)
        if years or (steps == {1} and numbers[0] == "0"):
            return False
    if not numbers:
        return any(map(dates.written, texts))
    # A header that holds a number also has a word above some column of numbers.
    return not any(
        not readings(text) and folded(text) not in NO_NUMBER and readings(cell)
        for row in below[:5]
        for text, cell in zip(texts, row, strict=False)
    )
