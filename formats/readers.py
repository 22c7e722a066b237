"""The reader for each file extension. A reader yields (location, row)."""

import itertools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from formats.json_reader import read_json_rows
from formats.table_reader import read_table
from formats.text_files import MAX_ROW_SIZE, Rows, check_row_size, iter_lines

ARROW_EXTENSIONS = (".parquet", ".arrow")
MAX_ROWS_PER_BATCH = 1024


def read_prompt_lines(path: Path) -> Rows:
    for line_number, line in enumerate(iter_lines(path), 1):
        if line.strip():
            yield f"{path}, line {line_number}", {"prompt": line.rstrip("\n")}


def number_rows(source_name: str, rows: Iterable[dict[str, Any]]) -> Rows:
    for row_number, row in enumerate(rows, 1):
        yield f"{source_name}, row {row_number}", row


def read_record_batches(path: Path, batches: Iterable[Any]) -> Rows:
    return number_rows(str(path), itertools.chain.from_iterable(batch.to_pylist() for batch in batches))


def read_parquet(path: Path) -> Rows:
    from pyarrow import parquet

    file = parquet.ParquetFile(path)
    groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
    row_size = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
    check_row_size(row_size, f"{path}, its average row")
    batch_size = min(MAX_ROWS_PER_BATCH, 1 + MAX_ROW_SIZE // (row_size + 1))
    return read_record_batches(path, file.iter_batches(batch_size))


def read_arrow(path: Path) -> Rows:
    """Read the IPC stream that datasets' save_to_disk writes."""
    import pyarrow

    return read_record_batches(path, pyarrow.ipc.open_stream(pyarrow.memory_map(str(path))))


READERS: dict[str, Callable[[Path], Rows]] = {
    ".jsonl": read_json_rows,
    ".ndjson": read_json_rows,
    ".json": read_json_rows,
    ".csv": read_table,
    ".tsv": read_table,
    ".parquet": read_parquet,
    ".arrow": read_arrow,
    ".txt": read_prompt_lines,
}
