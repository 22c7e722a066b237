"""Read rows from JSON Lines, a JSON array, consecutive objects, or one object that wraps the rows."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from errors import UserError
from formats.messages import MAX_NESTING_DEPTH
from formats.shapes import KNOWN_COLUMNS
from formats.text_files import Rows, check_row_size, iter_lines, open_text, read_if_small

WRAPPER_KEYS = {"data", "rows", "items", "examples", "instances", "records", "train"}  # as in {"data": [...]}
MULTILINE_JSON_START = re.compile(r"\s*(\[|\{[ \t]*\n|\{[^\n]*\[[ \t]*\n)")
NON_SPACE = re.compile(r"\S")


def read_json_rows(path: Path) -> Rows:
    """The layout is detected from the content, because each is commonly saved under both .json and .jsonl."""
    with open_text(path) as file:
        start = file.read(4096)
    if MULTILINE_JSON_START.match(start):
        rows = number_items(path, iter_json_items(path, is_array=start.lstrip().startswith("[")))
    else:
        rows = read_json_lines(path)
    first_rows = list(itertools.islice(rows, 2))
    if len(first_rows) == 1:
        return unwrap_rows(path, *first_rows[0])
    return itertools.chain(first_rows, rows)


def number_items(path: Path, items: Any) -> Rows:
    for number, item in enumerate(items, 1):
        yield f"{path}, item {number}", item


def make_json_error(error: Exception, path: Path, first_line: int) -> UserError:
    if isinstance(error, json.JSONDecodeError):
        line_number = first_line + error.lineno - 1
        return UserError(f"{path}, line {line_number}: not valid JSON ({error.msg}, column {error.colno}).")
    return UserError(f"{path}, line {first_line}: nested more than {MAX_NESTING_DEPTH} deep.")


def read_json_lines(path: Path) -> Rows:
    for line_number, line in enumerate(iter_lines(path), 1):
        if line.isspace():
            continue
        try:
            row = json.loads(line.rstrip("\n"))
        except (json.JSONDecodeError, RecursionError) as error:
            raise make_json_error(error, path, line_number) from None
        yield f"{path}, line {line_number}", row


def iter_json_items(path: Path, is_array: bool) -> Iterator[Any]:
    """A small file is parsed by the json module, which accepts Python's NaN and reports line numbers."""
    text = read_if_small(path)
    if text is None:
        yield from stream_json_items(path, is_array)
        return
    try:
        yield from json.loads(text) if is_array else iter_concatenated_values(text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise make_json_error(error, path, 1) from None


def iter_concatenated_values(text: str) -> Iterator[Any]:
    decoder = json.JSONDecoder()
    start = NON_SPACE.search(text)
    while start:
        value, end = decoder.raw_decode(text, start.start())
        yield value
        start = NON_SPACE.search(text, end)


class RowLimitedReader:
    """The byte stream for ijson. It raises once the current item exceeds the row size limit."""

    def __init__(self, file: IO[str], path: Path) -> None:
        self.file = file
        self.path = path
        self.item_number = 1
        self.item_size = 0

    def read(self, size: int) -> bytes:
        check_row_size(self.item_size, f"{self.path}, item {self.item_number}")
        text = self.file.read(size)
        self.item_size += len(text)
        return text.encode()

    def start_next_item(self) -> None:
        self.item_number += 1
        self.item_size = 0


def stream_json_items(path: Path, is_array: bool) -> Iterator[Any]:
    import ijson

    with open_text(path) as file:
        reader = RowLimitedReader(file, path)
        prefix = "item" if is_array else ""
        try:
            for item in ijson.items(reader, prefix, multiple_values=not is_array, use_float=True):
                reader.start_next_item()
                yield item
        except ijson.JSONError as error:
            cause = str(error).partition("\n")[0]
            raise UserError(f"{path}, item {reader.item_number}: not valid JSON ({cause}). Try JSONL.") from None


def unwrap_rows(path: Path, location: str, document: Any) -> Rows:
    """Yield the rows of a file that holds a single JSON value."""
    if not isinstance(document, dict) or not document:
        yield location, document
        return
    wrapper_keys = list(WRAPPER_KEYS & document.keys())
    is_wrapper = len(wrapper_keys) == 1 and not KNOWN_COLUMNS & document.keys()
    if is_wrapper and isinstance(document[wrapper_keys[0]], list):
        items = document[wrapper_keys[0]]
        if "columns" in document:  # pandas' orient="split"
            items = [dict(zip(document["columns"], cells, strict=True)) for cells in items]
        yield from number_items(path, items)
    elif is_pandas_column_layout(document):
        for index in next(iter(document.values())):
            yield f"{path}, row {index}", {name: cells[index] for name, cells in document.items()}
    else:
        yield location, document


def is_pandas_column_layout(document: dict[str, Any]) -> bool:
    """DataFrame.to_json's default is {column: {row index: cell}}."""
    first_column = next(iter(document.values()))
    if not isinstance(first_column, dict) or not "".join(first_column).isdigit():
        return False
    return all(isinstance(column, dict) and column.keys() == first_column.keys() for column in document.values())
