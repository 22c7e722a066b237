"""Tokenise a stream of rows, and write them to a directory of flat arrays that data.Dataset memory-maps."""

import gc
import hashlib
import itertools
import json
import math
import struct
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from configurator import RowKind
from errors import UserError
from files import write_json
from formats.chat import ChatRenderer, Rendered
from formats.rows import Example, parse_prompt_row, parse_row
from formats.sequences import (
    SEQUENCES_PER_ROW,
    Outcome,
    align_raw_pair,
    count_target_tokens,
    extract_prompt,
    render_sequences,
    split_document,
    truncate_row,
)
from formats.shapes import Shape
from formats.sources import SourceRow, pickle_row
from formats.text_files import MAX_ROW_SIZE
from packing import Tokens, count_tree_tokens

METADATA_FILE = "metadata"  # JSON. With no extension, it is not read as data if cache_dir is in a data directory.
ARRAY_DTYPES = {  # one file each
    "ids": np.int32,  # [tokens]
    "is_target": bool,  # [tokens] the loss mask
    "lengths": np.int64,  # [sequences]
    "prompt_keys": np.uint64,  # [rows]
    "records": np.uint8,  # the pickled Row.record of each row
    "record_bounds": np.int64,  # [rows * 2] start and end in `records`; a document's chunks share one record
    "dropped_prompt_keys": np.uint64,
    "untruncated_lengths": np.int64,  # of every sequence in the data, before max_len is applied
}
CHARACTERS_PER_BATCH = 2**21
MAX_LISTED_COLUMNS = 20


class MappedRow(NamedTuple):
    source: SourceRow
    row: Any  # after map_row


class RenderedRow(NamedTuple):
    mapped: MappedRow
    example: Example
    values: dict[str, float]  # the script's numeric columns
    prompt_key: bytes
    sequences: list[Rendered]


class Digests:
    """Hashes that a stored run compares when it resumes. Changing the hashed bytes makes it a different run."""

    def __init__(self) -> None:
        self.tokens = hashlib.sha256()
        self.columns = hashlib.sha256()
        self.mapped_rows = hashlib.sha256()
        self.has_mapped_rows = False
        self.encode_columns = json.JSONEncoder(default=str, skipkeys=True).encode
        # The repr of an arbitrary object holds its address, which differs between processes.
        self.encode_mapped_row = json.JSONEncoder(default=lambda value: type(value).__name__, skipkeys=True).encode

    def add_sequence(self, sequence: Tokens) -> None:
        self.tokens.update(sequence.ids.data)
        self.tokens.update(sequence.is_target.data)

    def add_columns(self, row: RenderedRow, prompt: list[Any], kind: RowKind) -> None:
        original = row.mapped.source.row
        encoded = self.encode_columns({"prompt": prompt, "row": original, "values": row.values})
        self.columns.update(f", {encoded[1:]}".encode())
        if kind == "prompts":  # a reward can read any column
            self.tokens.update(repr(original).encode())
        if row.mapped.row is not original:
            self.has_mapped_rows = True
            self.mapped_rows.update(self.encode_mapped_row(row.mapped.row).encode())

    def get_metadata(self) -> dict[str, str]:
        return {
            "digest": self.tokens.hexdigest(),
            "columns": self.columns.hexdigest()[:24],
            "mapped_rows_digest": self.mapped_rows.hexdigest()[:24] if self.has_mapped_rows else "",
        }


class CacheWriter:
    def __init__(
        self,
        chat: ChatRenderer,
        kind: RowKind,
        max_len: int,
        value_columns: tuple[str, ...],
        split_by_row: bool = False,
    ) -> None:
        """`split_by_row`: rows are held out by all of their columns, since they may share one opening prompt."""
        self.split_by_row = split_by_row
        self.chat = chat
        self.kind = kind
        self.max_len = max_len
        self.value_columns = value_columns
        self.files: dict[str, IO[bytes]] = {}
        self.digests = Digests()
        self.outcome_counts = Counter({Outcome.KEPT: 0})
        self.first_locations: dict[Outcome, str] = {}
        self.shapes: dict[Shape, None] = {}  # an ordered set
        self.has_implicit_prompts: dict[str, bool] = {}  # by source
        self.is_templated = False
        self.max_token_id = 0
        self.max_row_tokens = 0
        self.dropped_reasoning_count = 0
        self.target_token_count = 0
        self.truncated_target_count = 0

    def write(self, directory: Path, rows: Iterable[MappedRow]) -> None:
        with ExitStack() as stack:
            stack.enter_context(defer_garbage_collection())
            for name in ARRAY_DTYPES:
                self.files[name] = stack.enter_context((directory / name).open("wb"))
            for batch, sequences in self.iter_tokenized_batches(rows):
                self.write_batch(batch, sequences)
        write_json(directory / METADATA_FILE, self.get_metadata() | {"file_sizes": get_file_sizes(directory)})

    def iter_tokenized_batches(self, rows: Iterable[MappedRow]) -> Iterator[tuple[list[RenderedRow], list[Tokens]]]:
        """The tokenizer releases the GIL, so a thread tokenises one batch while the next is read and rendered."""
        with ThreadPoolExecutor(1) as executor:
            pending = []
            for batch in self.iter_rendered_batches(rows):
                texts = list(itertools.chain.from_iterable(row.sequences for row in batch))
                pending.append((batch, executor.submit(self.chat.tokenize, texts)))
                if len(pending) > 1:
                    previous_batch, future = pending.pop(0)
                    yield previous_batch, future.result()
            for batch, future in pending:
                yield batch, future.result()

    def iter_rendered_batches(self, rows: Iterable[MappedRow]) -> Iterator[list[RenderedRow]]:
        batch = []
        character_count = 0
        for mapped in rows:
            location = mapped.source.location
            if mapped.row is None and mapped.source.row is not None:
                self.outcome_counts[Outcome.SKIPPED] += 1
                continue
            try:
                row = self.render_row(mapped)
            except UserError as error:
                raise UserError(f"{location}: {error}") from None
            except UnicodeEncodeError:
                raise UserError(f"{location}: this row has half of a Unicode surrogate pair.") from None
            batch.append(row)
            # The constant bounds the number of empty rows in a batch.
            character_count += 100 + sum(len(sequence.text) for sequence in row.sequences)
            if character_count > CHARACTERS_PER_BATCH:
                yield batch
                batch = []
                character_count = 0
        yield batch

    def render_row(self, mapped: MappedRow) -> RenderedRow:
        row, values = extract_value_columns(mapped.row, self.value_columns)
        parse = parse_prompt_row if self.kind == "prompts" else parse_row
        example, shape = parse(row, self.chat.wraps_strings)
        self.shapes[shape] = None
        self.check_consistent_prompts(mapped.source, example, shape)
        # Computed before extract_prompt, so that every kind of script holds out the same prompts.
        prompt_key = compute_prompt_key(example)
        if self.split_by_row:
            columns = self.digests.encode_mapped_row([mapped.source.raw_row, mapped.row])
            prompt_key = hashlib.sha256(columns.encode()).digest()[: len(prompt_key)]
        if self.kind == "prompts":
            example = extract_prompt(example)

        sequences = render_sequences(example, self.chat, self.kind)
        if any(len(sequence.text.encode()) > MAX_ROW_SIZE for sequence in sequences):
            raise UserError(f"this row is larger than {MAX_ROW_SIZE:,} bytes.")
        if not self.chat.is_raw(example):
            self.is_templated = True
        if any(sequence.drops_prior_reasoning for sequence in sequences):
            self.dropped_reasoning_count += 1
        return RenderedRow(mapped, example, values, prompt_key, sequences)

    def check_consistent_prompts(self, source: SourceRow, example: Example, shape: Shape) -> None:
        """A pair whose prompt cell is null would otherwise take the common prefix of its completions as its prompt."""
        is_implicit = shape.name == "implicit prompt" and example.kind == "strings"
        if self.has_implicit_prompts.setdefault(source.source_name, is_implicit) != is_implicit:
            raise UserError("some rows of this file have a prompt column, and others do not.")

    def write_batch(self, batch: list[RenderedRow], sequences: list[Tokens]) -> None:
        if sequences:
            all_ids = np.concatenate([sequence.ids for sequence in sequences])
            self.max_token_id = int(all_ids.max(initial=self.max_token_id))
        self.write_integers("untruncated_lengths", [len(sequence.ids) for sequence in sequences])
        start = 0
        for row in batch:
            end = start + len(row.sequences)
            self.write_row(row, sequences[start:end])
            start = end
        self.target_token_count += count_target_tokens(sequences)

    def write_row(self, row: RenderedRow, sequences: list[Tokens]) -> None:
        dataset_rows, outcome = self.fit_to_max_len(row, sequences)
        self.outcome_counts[outcome] += 1
        self.first_locations.setdefault(outcome, row.mapped.source.location)
        if not dataset_rows:
            self.files["dropped_prompt_keys"].write(row.prompt_key)
            return

        record = build_record(row)
        record_start = self.files["records"].tell()
        record_end = record_start + self.files["records"].write(pickle_row(record, record["where"]))
        for dataset_row in dataset_rows:
            self.files["prompt_keys"].write(row.prompt_key)
            self.write_integers("record_bounds", [record_start, record_end])
            self.write_sequences(dataset_row)
        self.digests.add_columns(row, record["prompt"], self.kind)

    def fit_to_max_len(self, row: RenderedRow, sequences: list[Tokens]) -> tuple[list[list[Tokens]], Outcome]:
        """Return the sequences of each dataset row that results: none, one, or several for a long document."""
        if len(sequences) == 2 and self.chat.is_raw(row.example):
            align_raw_pair(*sequences)

        is_document = self.kind == "dialogues" and row.example.kind == "text"
        if is_document and sequences and len(sequences[0].ids) > self.max_len:
            chunks = split_document(sequences[0], self.max_len, has_bos=bool(self.chat.tokenizer.raw_prefix))
            return [[chunk] for chunk in chunks], Outcome.SPLIT

        truncated, outcome = truncate_row(sequences, self.kind, self.max_len)
        if outcome in (Outcome.TRUNCATED, Outcome.TOO_LONG):
            self.truncated_target_count += count_target_tokens(sequences) - count_target_tokens(truncated)
        if not truncated:
            return [], outcome
        return [truncated], outcome

    def write_sequences(self, sequences: list[Tokens]) -> None:
        lengths = [len(sequence.ids) for sequence in sequences]
        self.write_integers("lengths", lengths)
        for sequence in sequences:
            self.files["ids"].write(sequence.ids.data)
            self.files["is_target"].write(sequence.is_target.data)
            self.digests.add_sequence(sequence)
        if sum(lengths) > self.max_row_tokens:  # an upper bound, which is cheaper than the tree's size
            tree_tokens = count_tree_tokens([sequence.ids for sequence in sequences])
            self.max_row_tokens = max(self.max_row_tokens, tree_tokens)

    def write_integers(self, name: str, values: list[int]) -> None:
        self.files[name].write(struct.pack(f"{len(values)}q", *values))

    def get_metadata(self) -> dict[str, Any]:
        unused_columns = itertools.chain.from_iterable(shape.unused_columns for shape in self.shapes)
        return self.digests.get_metadata() | {
            "answers_per_row": SEQUENCES_PER_ROW[self.kind],
            "templated": self.is_templated,
            "largest_id": self.max_token_id,
            "longest_row": self.max_row_tokens,
            "shapes": list(dict.fromkeys(shape.name for shape in self.shapes)),
            "unused_columns": list(dict.fromkeys(unused_columns))[:MAX_LISTED_COLUMNS],
            "outcome_counts": self.outcome_counts,
            "first_locations": self.first_locations,
            "dropped_reasoning_count": self.dropped_reasoning_count,
            "target_token_count": self.target_token_count,
            "truncated_target_count": self.truncated_target_count,
        }


@contextmanager
def defer_garbage_collection() -> Iterator[None]:
    """Rows create millions of small objects and no reference cycles. Searching for cycles takes a third of the time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(10**6)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def get_file_sizes(directory: Path) -> dict[str, int]:
    return {name: (directory / name).stat().st_size for name in ARRAY_DTYPES}


def compute_prompt_key(example: Example) -> bytes:
    """Return the 8-byte hash by which rows are held out. Stored runs depend on its value."""
    messages = example.prompt
    if not messages and example.completions:
        messages = example.completions[0]
    text = "\0".join(message["content"].strip() for message in messages)
    return hashlib.sha256(text.encode(errors="replace")).digest()[:8]


def build_record(row: RenderedRow) -> dict[str, Any]:
    """Return Row.record, plus the script's numeric columns under "values"."""
    source = row.mapped.source
    columns = source.raw_row
    if row.mapped.row is not source.row:
        columns = dict(source.raw_row) | row.mapped.row
    prompt = row.example.prompt
    if row.example.prefill:
        prompt = [*prompt, row.example.prefill]
    return {
        "where": source.location,
        "prompt": prompt,
        "row": columns,
        "is_conversational": row.example.is_conversational,
        "values": row.values,
    }


def extract_value_columns(row: Any, names: tuple[str, ...]) -> tuple[Any, dict[str, float]]:
    """Return `row` without the columns in `names`, which the script reads itself, and their values as floats."""
    if not names or not isinstance(row, dict):
        return row, {}
    remaining = {str(column).strip().lower(): value for column, value in row.items()}
    values = {}
    for name in names:
        values[name] = parse_number(remaining.pop(name.lower(), None), name)
    return remaining, values


def parse_number(value: Any, column: str) -> float:
    text = str(value).strip().lower()
    if text in ("true", "false"):
        return 1.0 if text == "true" else 0.0
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise UserError(f"this script needs a number, true or false in the column {column}, not {text[:40]}.")
    return number
