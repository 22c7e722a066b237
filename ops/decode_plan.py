"""The work table of the decode kernel: which program reads which keys, for which sequences. It is built on the host.

Adjacent sequences whose block tables begin alike form a tile, and the tile's shared keys are read once for all of its
queries. Long key ranges are cut into splits that run in parallel (flash-decoding), and a second kernel merges them.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

BLOCK_SIZE = 64  # tokens in a block of the KV cache
QUERIES_PER_TILE = 64
TARGET_PROGRAM_COUNT = 2048  # several waves on the largest GPUs
MIN_SPLIT_TOKENS = 128
MAX_SHARING_DEPTH = 3  # nested shared prefixes, such as a system prompt, then a prompt
UNBOUNDED = 2**30


class WorkItem(NamedTuple):
    """The work of one program per KV head."""

    first_row: int
    row_count: int  # 0 in the padding of the table
    key_start: int
    key_stop: int  # the kernel also stops at the row's position, so a plan stays valid while the rows grow
    split_index: int  # which of each row's partial results it writes


class DecodePlan(NamedTuple):
    work_items: np.ndarray  # [capacity, 5] int32, a WorkItem per line. The capacity depends on B alone.
    split_counts: np.ndarray  # [B] int32, each row's number of partial results


def get_max_splits(batch_size: int) -> int:
    """Per row. A large batch fills the GPU with fewer, and its buffer of partial results must stay small."""
    return 32 if batch_size <= 64 else 12


class Segment(NamedTuple):
    """A range of keys that adjacent rows have in common."""

    rows: range
    key_start: int
    key_stop: int


def plan_decode(
    block_tables: np.ndarray, positions: np.ndarray, row_count: int, num_heads: int, num_kv_heads: int
) -> DecodePlan:
    """block_tables is [B, M], sorted, and positions is [B]. The rows from `row_count` on are padding."""
    batch_size = len(positions)
    rows_per_tile = max(QUERIES_PER_TILE // (num_heads // num_kv_heads), 1)
    segments = list(iter_segments(block_tables, positions, range(row_count), rows_per_tile))

    total_keys = sum(segment.key_stop - segment.key_start for segment in segments)
    target_item_count = max(TARGET_PROGRAM_COUNT // num_kv_heads, 1)
    max_splits = get_max_splits(batch_size)
    max_full_splits = max_splits - (MAX_SHARING_DEPTH + 1)  # each of a row's segments can end in a short split
    split_size = max(MIN_SPLIT_TOKENS, total_keys / target_item_count, positions.max() / max_full_splits)
    split_size = math.ceil(split_size / BLOCK_SIZE) * BLOCK_SIZE

    items = []
    split_counts = np.zeros(batch_size, np.int32)
    for rows, key_start, key_stop in segments:
        starts = range(key_start, max(key_stop, key_start + 1), split_size)
        for split_index, start in enumerate(starts, int(split_counts[rows.start])):
            is_growing = len(rows) == 1 and start == starts[-1]
            stop = UNBOUNDED if is_growing else min(start + split_size, key_stop)
            items.append(WorkItem(rows.start, len(rows), start, stop, split_index))
        split_counts[rows.start : rows.stop] += len(starts)

    # Longest first, so that the last wave of programs is short.
    items.sort(key=lambda item: item.key_start - min(item.key_stop, positions[item.first_row]))
    capacity = min(target_item_count + 2 * batch_size, batch_size * max_splits)
    work_items = np.zeros((capacity, len(WorkItem._fields)), np.int32)
    work_items[: len(items)] = items
    return DecodePlan(work_items, split_counts)


def iter_segments(
    block_tables: np.ndarray, positions: np.ndarray, rows: range, max_rows: int, first_block: int = 0, depth: int = 0
) -> Iterator[Segment]:
    """These rows' keys from `first_block` on. A row's segments come in order, and the last is its own."""
    start = rows.start
    while start < rows.stop:
        stop = start + 1
        while stop < min(start + max_rows, rows.stop) and depth < MAX_SHARING_DEPTH:
            if block_tables[stop, first_block] != block_tables[start, first_block]:
                break
            stop += 1
        if stop - start == 1:
            yield Segment(range(start, stop), first_block * BLOCK_SIZE, int(positions[start]))
        else:
            # The block of a row's current position is its own, so the rows differ there at the latest.
            tables = block_tables[start:stop, first_block:]
            stop_block = first_block + int((tables != tables[0]).any(0).argmax())
            yield Segment(range(start, stop), first_block * BLOCK_SIZE, stop_block * BLOCK_SIZE)
            yield from iter_segments(block_tables, positions, range(start, stop), max_rows, stop_block, depth + 1)
        start = stop
