"""The index tensors with which ops/delta_rule.py runs a recurrence over a forest of tokens. They are built on the host.

Each branch is cut into chunks, and a chunk starts from the final state of its parent chunk. Chunks of equal depth form
a level, which is computed as one batch.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ops.layers import to_device

CHUNK_SIZES = (64, 32, 16, 8)
STATE_COST_IN_TOKENS = 24  # a chunk's state takes about as much memory and time as this many of its tokens
# Padding and states may take this multiple of the tokens' own memory. Beyond it, the heads are computed in groups.
MAX_COST_RATIO = 2


class ChunkPlan(NamedTuple):
    """For T tokens, S initial states and F final states. K is the convolution's kernel size."""

    # [K, T] each token's convolution inputs, oldest first. Index T + s * (K - 1) + i is input i of initial state s.
    conv_indices: Tensor
    chunk_size: int
    token_chunks: Tensor  # [T] each token's chunk. Chunks are numbered level by level.
    token_offsets: Tensor  # [T] its index in that chunk
    # For each level, its chunks' parents as indices into the previous level, or at level 0 into the initial states.
    parents_by_level: tuple[Tensor, ...]
    final_tokens: Tensor  # [F] the tokens after which the state is returned. Each ends a chunk.
    head_group_count: int


class Chunk(NamedTuple):
    start: int
    stop: int
    parent: int


def plan_chunks(parents: np.ndarray, final_tokens: np.ndarray, kernel_size: int, device: torch.device) -> ChunkPlan:
    """`parents` [T] has each token's parent, which precedes it, or -1 - s for a root that follows initial state s."""
    token_count = len(parents)
    branch_stops = find_branch_stops(parents, final_tokens)
    branch_lengths = np.diff(branch_stops, prepend=0)

    def estimate_cost(chunk_size: int) -> int:
        return int(np.ceil(branch_lengths / chunk_size).sum()) * (chunk_size + STATE_COST_IN_TOKENS)

    chunk_size = min(CHUNK_SIZES, key=estimate_cost)
    levels = split_into_levels(parents, branch_stops, chunk_size)
    chunks = [chunk for level in levels for chunk in level]
    token_chunks, token_offsets = np.zeros((2, token_count), np.int64)
    for chunk_index, (start, stop, _) in enumerate(chunks):
        token_chunks[start:stop] = chunk_index
        token_offsets[start:stop] = np.arange(stop - start)
    chunk_parents = np.array([chunk.parent for chunk in chunks])
    return ChunkPlan(
        conv_indices=to_device(find_conv_indices(parents, kernel_size), device),
        chunk_size=chunk_size,
        token_chunks=to_device(token_chunks, device),
        token_offsets=to_device(token_offsets, device),
        parents_by_level=to_device(chunk_parents, device).split([len(level) for level in levels]),
        final_tokens=to_device(final_tokens, device),
        head_group_count=math.ceil(estimate_cost(chunk_size) / (MAX_COST_RATIO * token_count)),
    )


def find_branch_stops(parents: np.ndarray, final_tokens: np.ndarray) -> np.ndarray:
    """One past each branch's last token. A branch ends wherever its state is needed by anything but the next token."""
    is_child_of_previous = parents == np.arange(len(parents)) - 1
    is_child_of_previous[0] = False
    is_last = np.append(~is_child_of_previous[1:], True)
    is_last[parents[~is_child_of_previous & (parents >= 0)]] = True
    is_last[final_tokens] = True
    return np.flatnonzero(is_last) + 1


def split_into_levels(parents: np.ndarray, branch_stops: np.ndarray, chunk_size: int) -> list[list[Chunk]]:
    levels: list[list[Chunk]] = []
    location_by_last_token: dict[int, tuple[int, int]] = {}  # a chunk's level, and its index in that level
    start = 0
    for branch_stop in branch_stops.tolist():
        while start < branch_stop:
            stop = min(start + chunk_size, branch_stop)
            parent_token = int(parents[start])
            if parent_token < 0:
                level = 0
                parent = -1 - parent_token
            else:
                parent_level, parent = location_by_last_token[parent_token]
                level = parent_level + 1
            if level == len(levels):
                levels.append([])
            location_by_last_token[stop - 1] = (level, len(levels[level]))
            levels[level].append(Chunk(start, stop, parent))
            start = stop
    return levels


def find_conv_indices(parents: np.ndarray, kernel_size: int) -> np.ndarray:
    token_count = len(parents)
    history_size = kernel_size - 1
    state_count = -parents.min()
    # The inputs that an initial state stores follow the tokens, each the child of the one before it.
    last_history_input = token_count - parents * history_size - 1
    token_parents = np.where(parents < 0, last_history_input, parents)
    history_parents = token_count + np.arange(state_count * history_size) - 1
    all_parents = np.concatenate([token_parents, history_parents])

    ancestors = [np.arange(token_count)]
    for _ in range(history_size):
        ancestors.insert(0, all_parents[ancestors[0]])
    return np.stack(ancestors)
