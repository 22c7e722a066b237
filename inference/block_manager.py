"""Reference-counted allocation of the KV cache's blocks, with prefix caching.

A block is identified by a hash of all tokens up to its last. So a prompt's samples, and an episode's turns, share full
blocks because their token ids are equal, and a rewritten history is simply a miss. A partial block is copied instead.
"""

import hashlib
import heapq
import itertools
import math
from collections.abc import Iterable

import numpy as np

from ops.decode_plan import BLOCK_SIZE

PADDING_BLOCK = 0  # never allocated. The rows that pad a batch read and write it.


def count_blocks(token_count: int) -> int:
    return math.ceil(token_count / BLOCK_SIZE)


def hash_prefixes(token_ids: np.ndarray, lengths: Iterable[int], use_long_rope: bool) -> list[bytes]:
    """For ascending `lengths`. The RoPE frequencies are included, since cached keys are already rotated."""
    running_hash = hashlib.blake2b(b"long" if use_long_rope else b"short", digest_size=16)
    hashes = []
    for start, stop in itertools.pairwise([0, *lengths]):
        running_hash.update(token_ids[start:stop].tobytes())
        hashes.append(running_hash.digest())
    return hashes


def compute_block_hashes(token_ids: np.ndarray, use_long_rope: bool) -> list[bytes]:
    """One for each block that the tokens occupy. The last block may be partial."""
    lengths = [*range(BLOCK_SIZE, len(token_ids), BLOCK_SIZE), len(token_ids)]
    return hash_prefixes(token_ids, lengths, use_long_rope)


class BlockManager:
    """Blocks are numbered from 1 to block_count. A cached block that no sequence uses stays until it is evicted."""

    def __init__(self, block_count: int) -> None:
        self.ref_counts = [0] * (1 + block_count)
        self.empty_blocks = list(range(PADDING_BLOCK + 1, 1 + block_count))  # a heap
        self.evictable_blocks: dict[int, None] = {}  # an ordered set, least recently used first
        self.block_by_hash: dict[bytes, int] = {}
        self.hash_by_block: dict[int, bytes] = {}

    def count_free_blocks(self) -> int:
        return len(self.empty_blocks) + len(self.evictable_blocks)

    def find_cached_prefix(self, block_hashes: list[bytes]) -> list[int]:
        blocks = []
        for block_hash in block_hashes:
            if block_hash not in self.block_by_hash:
                break
            blocks.append(self.block_by_hash[block_hash])
        return blocks

    def find_partial_block(self, token_ids: np.ndarray, start: int, use_long_rope: bool) -> tuple[int | None, int]:
        """The cached partial block that has the most of the tokens from `start` on, and the position after them."""
        lengths = range(start + 1, min(start + BLOCK_SIZE, len(token_ids) + 1))
        hashes = hash_prefixes(token_ids, lengths, use_long_rope)
        for length, prefix_hash in zip(reversed(lengths), reversed(hashes), strict=True):
            if prefix_hash in self.block_by_hash:
                return self.block_by_hash[prefix_hash], length
        return None, start

    def count_referenced_blocks(self, blocks: list[int]) -> int:
        return sum(self.ref_counts[block] > 0 for block in blocks)

    def share_blocks(self, blocks: list[int]) -> None:
        for block in blocks:
            self.ref_counts[block] += 1
            self.evictable_blocks.pop(block, None)

    def allocate_block(self) -> int:
        """The lowest empty block, so that a CPU commits no more memory than it needs, or else an evicted one."""
        if self.empty_blocks:
            block = heapq.heappop(self.empty_blocks)
        else:
            block = next(iter(self.evictable_blocks))
            del self.evictable_blocks[block]
            del self.block_by_hash[self.hash_by_block.pop(block)]
        self.ref_counts[block] = 1
        return block

    def cache_blocks(self, blocks: list[int], block_hashes: list[bytes]) -> None:
        """Make the leading blocks of a sequence available to others. Nothing may write to them any more."""
        for block, block_hash in zip(blocks, block_hashes, strict=False):
            if block_hash not in self.block_by_hash:
                self.block_by_hash[block_hash] = block
                self.hash_by_block[block] = block_hash

    def free_blocks(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # a block is useless without its prefix, so the last ones are evicted first
            self.ref_counts[block] -= 1
            if self.ref_counts[block] > 0:
                continue
            if block in self.hash_by_block:
                self.evictable_blocks[block] = None
            else:
                heapq.heappush(self.empty_blocks, block)
