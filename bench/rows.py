"""Reading, writing and deriving the rows that benchmarks run on."""

import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

JsonRow = dict[str, Any]


def read_jsonl(path: Path) -> list[JsonRow]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def write_jsonl(path: Path, rows: Iterable[JsonRow]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8") as file:
        for row in rows:
            file.write(json.dumps(row) + "\n")
    return path


def split_last_message(row: JsonRow) -> JsonRow:
    """A `messages` row as `prompt` and `completion`. Given `messages`, TRL would also train on the prompt."""
    return {"prompt": row["messages"][:-1], "completion": row["messages"][-1:]}


def iter_unique_pairs(data_directory: Path, row_count: int) -> Iterator[JsonRow]:
    """The short pairs, repeated up to `row_count`. Each message gets the row's index, so no cache can hit."""
    pairs = itertools.cycle(read_jsonl(data_directory / "short_train.jsonl"))
    for index, pair in enumerate(itertools.islice(pairs, row_count)):
        row = {}
        for column, messages in pair.items():
            row[column] = [message | {"content": f"{message['content']} {index}"} for message in messages]
        yield row
