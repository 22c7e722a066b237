"""Open UTF-8 text files, plain or gzipped, and read their lines in bounded memory."""

import gzip
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from errors import UserError

Rows = Iterator[tuple[str, Any]]  # (location, row)
MAX_ROW_SIZE = 2**24


def open_text(path: Path) -> IO[str]:
    if path.suffix.lower() == ".gz":
        return gzip.open(path, "rt", encoding="utf-8-sig")
    return open(path, encoding="utf-8-sig")


def check_row_size(size: int, location: str) -> None:
    if size > MAX_ROW_SIZE:
        raise UserError(
            f"{location}: longer than {MAX_ROW_SIZE:,} characters. If it holds many rows, save it as JSONL."
        )


def iter_lines(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        for line_number, line in enumerate(iter(lambda: file.readline(MAX_ROW_SIZE + 1), ""), 1):
            if len(line) > MAX_ROW_SIZE:
                check_row_size(len(line), f"{path}, line {line_number}")
            yield line


def read_if_small(path: Path) -> str | None:
    """Return the file's text, or None if it is longer than one row may be."""
    with open_text(path) as file:
        text = file.read(MAX_ROW_SIZE + 1)
    return text if len(text) <= MAX_ROW_SIZE else None
