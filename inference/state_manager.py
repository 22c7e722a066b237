"""Allocation of recurrent states, for a model with Gated DeltaNet layers. It needs no torch.

A running sequence has one slot. A state cannot be rewound, so a prefill can resume from a cached prefix only where a
snapshot was taken. Snapshots use the remaining slots, and are identified and evicted as KV blocks are.
"""

import numpy as np

from inference.block_manager import PADDING_BLOCK, BlockManager, hash_prefixes
from inference.sequence import Sequence
from ops.decode_plan import BLOCK_SIZE

ZERO_STATE_SLOT = PADDING_BLOCK  # zeroed before each prefill. The rows that pad a decode batch write it.


class StateManager:
    def __init__(self, slot_count: int) -> None:
        self.slots = BlockManager(slot_count)

    def find_snapshot(self, token_ids: np.ndarray, max_length: int, use_long_rope: bool) -> tuple[int, int]:
        """The slot and the length of the longest snapshot that ends a block, or ends at `max_length`."""
        lengths = [*range(BLOCK_SIZE, max_length, BLOCK_SIZE), max_length]
        hashes = hash_prefixes(token_ids, lengths, use_long_rope)
        for length, prefix_hash in zip(reversed(lengths), reversed(hashes), strict=True):
            if prefix_hash in self.slots.block_by_hash:
                return self.slots.block_by_hash[prefix_hash], length
        return ZERO_STATE_SLOT, 0

    def allocate_slots(self, sequence: Sequence, block_hashes: list[bytes]) -> None:
        """The sequence's own slot, which the caller must know to be free, and those of its prefill's snapshots."""
        if sequence.initial_state_slot != ZERO_STATE_SLOT:  # it becomes the most recently used
            self.slots.share_blocks([sequence.initial_state_slot])
            self.slots.free_blocks([sequence.initial_state_slot])
        sequence.state_slot = self.slots.allocate_block()

        # The end of the prefix that other sequences have too, such as a system prompt. Then the last full block, for
        # the prompt's later samples, and for a next turn whose template rewrites this one.
        block_counts = [sequence.cached_token_count // BLOCK_SIZE, len(block_hashes) - 1]
        sequence.snapshot_slots = {}
        for block_count in block_counts:
            length = block_count * BLOCK_SIZE
            is_computed = length > sequence.prefill_start
            if is_computed and length not in sequence.snapshot_slots and self.slots.count_free_blocks():
                slot = self.slots.allocate_block()
                self.release_slot(slot, block_hashes[block_count - 1])
                sequence.snapshot_slots[length] = slot

    def release_slot(self, slot: int, prefix_hash: bytes | None) -> None:
        """With the hash of the tokens that its state has seen, it stays as a snapshot until it is evicted."""
        if prefix_hash is not None:
            self.slots.cache_blocks([slot], [prefix_hash])
        self.slots.free_blocks([slot])
