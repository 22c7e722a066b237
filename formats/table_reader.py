"""Read rows from CSV or TSV. Cells stay strings, except serialised lists of messages."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from errors import UserError
from formats.messages import parse_serialized_messages
from formats.shapes import KNOWN_COLUMNS
from formats.text_files import MAX_ROW_SIZE, Rows, check_row_size, iter_lines

MAX_HEADER_LINE = 20
QUOTED_CELL = re.compile('"[^"]*(""[^"]*)*"')


class Header(NamedTuple):
    line_index: int
    line: str
    delimiter: str


def normalize_names(cells: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]


def find_header(path: Path) -> Header:
    """Return the first line and delimiter that give known column names, or else any column names."""
    delimiters = "\t,;" if ".tsv" in path.name.lower() else ",;\t|"
    lines = list(itertools.islice(iter_lines(path), MAX_HEADER_LINE)) or [""]
    candidates = []
    quote_count = 0
    for line_index, line in enumerate(lines):
        if quote_count % 2 == 0:  # otherwise the line starts inside a quoted cell
            candidates += [Header(line_index, line, delimiter) for delimiter in delimiters]
        quote_count += line.count('"')
    return max(candidates, key=score_header)


def score_header(header: Header) -> tuple[int, int]:
    """Both counts are capped at 2, so that the earliest plausible line wins."""
    cells = next(csv.reader([header.line], delimiter=header.delimiter), [])
    names = [name for name in normalize_names(cells) if name]
    return min(len(KNOWN_COLUMNS.intersection(names)), 2), min(len(names), 2)


def is_unquoted_tsv(lines: Iterable[str]) -> bool:
    """Whether every line is a full row, and some cell has a quote character that no CSV writer would leave."""
    column_count = 0
    has_stray_quote = False
    for line in lines:
        if not line.strip():
            continue
        cells = line.rstrip("\n").split("\t")
        column_count = column_count or len(cells)
        if len(cells) != column_count or not cells[0] or column_count < 2:
            return False
        if any('"' in cell and not QUOTED_CELL.fullmatch(cell) for cell in cells):
            has_stray_quote = True
    return has_stray_quote


def iter_records(path: Path, header: Header) -> Iterator[tuple[str, list[str]]]:
    """Yield the location and the cells of each record, starting with the header."""
    location = f"{path}, line {header.line_index + 1}"
    record_size = 0

    def iter_limited_lines() -> Iterator[str]:
        nonlocal record_size
        for line in itertools.islice(iter_lines(path), header.line_index, None):
            record_size += len(line)
            check_row_size(record_size, location)
            yield line

    quoting: Any = csv.QUOTE_MINIMAL
    if header.delimiter == "\t" and is_unquoted_tsv(itertools.islice(iter_lines(path), header.line_index, None)):
        quoting = csv.QUOTE_NONE
    has_spaces = f"{header.delimiter} " in header.line  # typed by hand, as `a, b, c`
    reader = csv.reader(
        iter_limited_lines(), delimiter=header.delimiter, skipinitialspace=has_spaces, strict=True, quoting=quoting
    )
    try:
        for cells in reader:
            yield location, cells
            location = f"{path}, line {header.line_index + reader.line_num + 1}"
            record_size = 0
    except csv.Error as error:
        raise make_quoting_error(location, str(error)) from None


def make_quoting_error(location: str, cause: str) -> UserError:
    return UserError(
        f"{location}: {cause}. A cell with a delimiter or a quote must be quoted, with that quote doubled."
    )


def read_table(path: Path) -> Rows:
    csv.field_size_limit(MAX_ROW_SIZE)
    records = iter_records(path, find_header(path))
    location, header_cells = next(records, ("", []))
    names = normalize_names(header_cells)
    for name in names:
        if name and names.count(name) > 1:
            raise UserError(f"{location}: two columns are named {name}.")
    for location, cells in records:
        is_blank = not any(cell.strip() for cell in cells)
        if is_blank or normalize_names(cells) == names:  # concatenated files repeat the header
            continue
        if any(cells[len(names) :]) or any(names[len(cells) :]):
            raise make_quoting_error(location, f"{len(cells)} cells under a header of {len(names)}")
        named_cells = zip(names, cells, strict=False)
        yield location, {name: parse_serialized_messages(cell, location) for name, cell in named_cells if name}
