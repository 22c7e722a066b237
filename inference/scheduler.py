"""Continuous batching: which sequences are prefilled, decoded or preempted. It needs no model, and no torch."""

import math
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np

from inference.block_manager import BlockManager, compute_block_hashes, count_blocks
from inference.sequence import Sequence
from inference.state_manager import StateManager
from ops.decode_plan import BLOCK_SIZE
from packing import MAX_UNSHARED_TOKEN_RATIO, common_prefix_length

StopCondition = Callable[[list[int]], bool]  # the generated token ids -> whether they end in a stop string


@dataclass(frozen=True)
class SchedulerConfig:
    max_new_tokens: int
    block_count: int  # it must hold the longest sequence, and steps_per_sync more tokens
    max_num_seqs: int  # decoded at once
    max_prefill_tokens: int  # computed in one forward pass
    steps_per_sync: int = 1  # tokens that each sequence decodes between two calls to the scheduler
    stop_ids: Collection[int] = ()
    is_stopped: StopCondition | None = None
    long_rope_threshold: float = math.inf
    cache_completions: bool = False  # keep the blocks of generated tokens, for a later turn that begins with them
    # Slots for recurrent states: 0, or at least max_num_seqs. With cache_completions, steps_per_sync must then be 1.
    state_count: int = 0


class Scheduler:
    def __init__(self, config: SchedulerConfig) -> None:
        self.config = config
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.block_manager = BlockManager(config.block_count)
        self.state_manager = StateManager(config.state_count) if config.state_count else None

    def has_work(self) -> bool:
        return bool(self.waiting or self.running)

    def schedule_prefill(self) -> list[Sequence]:
        """Move waiting sequences to `running` and allocate their blocks, while all sequences have room to grow."""
        config = self.config
        if not self.waiting:
            return []
        expected_growth = max(config.max_new_tokens // 4, config.steps_per_sync)
        reserved_blocks = self.count_reserved_blocks(expected_growth)
        scheduled: list[Sequence] = []
        computed_tokens = 0
        attended_tokens = 0  # each distinct sequence in full: attention copies the keys of a cached prefix
        previous_ids = np.arange(0)
        while self.waiting and len(self.running) < config.max_num_seqs:
            sequence = self.waiting[0]
            ids = sequence.get_token_ids()
            sequence.use_long_rope = len(ids) > config.long_rope_threshold
            block_hashes = compute_block_hashes(ids, sequence.use_long_rope)
            cached_blocks = self.match_cached_prefix(sequence, ids, block_hashes)

            required_blocks = count_blocks(len(ids) + expected_growth)
            new_blocks = required_blocks - self.block_manager.count_referenced_blocks(cached_blocks)
            if self.running and new_blocks + reserved_blocks > self.block_manager.count_free_blocks():
                break

            # The prefill's prefix tree also shares the tokens after the last full block.
            new_tokens = len(ids) - max(sequence.prefill_start, common_prefix_length(previous_ids, ids))
            computed_tokens += new_tokens
            attended_tokens += len(ids) if new_tokens else 0
            is_over_budget = (
                computed_tokens > config.max_prefill_tokens
                or attended_tokens > MAX_UNSHARED_TOKEN_RATIO * config.max_prefill_tokens
            )
            if scheduled and new_tokens and is_over_budget:
                break

            self.allocate_sequence(self.waiting.popleft(), cached_blocks, block_hashes)
            reserved_blocks += required_blocks - len(sequence.block_table)
            scheduled.append(sequence)
            previous_ids = ids
        return scheduled

    def match_cached_prefix(self, sequence: Sequence, ids: np.ndarray, block_hashes: list[bytes]) -> list[int]:
        """Set where the sequence's prefill starts, and return the cached full blocks that it can share."""
        # The last token is always computed, because its logits are needed.
        cached_blocks = self.block_manager.find_cached_prefix(block_hashes[:-1])
        sequence.cached_token_count = len(cached_blocks) * BLOCK_SIZE
        if self.config.cache_completions:
            sequence.copied_block, sequence.cached_token_count = self.block_manager.find_partial_block(
                ids[:-1], sequence.cached_token_count, sequence.use_long_rope
            )
        sequence.prefill_start = sequence.cached_token_count
        if self.state_manager:
            sequence.initial_state_slot, sequence.prefill_start = self.state_manager.find_snapshot(
                ids, sequence.cached_token_count, sequence.use_long_rope
            )
        return cached_blocks

    def count_reserved_blocks(self, expected_growth: int) -> int:
        """The free blocks that the running sequences will probably need. Keeping them back avoids most preemptions."""
        reserved = 0
        outgrowing_count = 0  # of the sequences that max_new_tokens allows to need more than that
        for sequence in self.running:
            prompt_length = len(sequence.request.prompt)
            expected_blocks = max(count_blocks(prompt_length + expected_growth), len(sequence.block_table))
            reserved += expected_blocks - len(sequence.block_table)
            outgrowing_count += count_blocks(prompt_length + self.config.max_new_tokens) > expected_blocks
        return reserved + outgrowing_count // 4

    def allocate_sequence(self, sequence: Sequence, cached_blocks: list[int], block_hashes: list[bytes]) -> None:
        """Its full blocks are cached at once. A sequence that shares them is in the same prefill, or a later one."""
        self.block_manager.share_blocks(cached_blocks)
        new_block_count = count_blocks(len(sequence)) - len(cached_blocks)
        sequence.block_table = cached_blocks + [self.block_manager.allocate_block() for _ in range(new_block_count)]
        self.block_manager.cache_blocks(sequence.block_table, block_hashes[: len(sequence) // BLOCK_SIZE])
        if self.state_manager:
            self.state_manager.allocate_slots(sequence, block_hashes)
        self.running.append(sequence)

    def allocate_or_preempt(self) -> None:
        """Give each running sequence the blocks for its next decode steps.

        If no block is free, preempt the sequence with the fewest generated tokens.
        """
        for sequence in list(self.running):
            required_blocks = count_blocks(len(sequence) - 1 + self.config.steps_per_sync)
            # The sequence may itself be preempted, which empties its block table.
            while sequence.block_table and len(sequence.block_table) < required_blocks:
                if self.block_manager.count_free_blocks():
                    sequence.block_table.append(self.block_manager.allocate_block())
                else:
                    self.preempt(min(reversed(self.running), key=lambda other: len(other.token_ids)))

    def append_tokens(self, sequence: Sequence, token_ids: list[int], logps: list[float]) -> None:
        """Record sampled tokens. Those that were decoded past the end of the sequence are dropped."""
        config = self.config
        for token_id, logp in zip(token_ids, logps, strict=True):
            sequence.token_ids.append(token_id)
            sequence.logps.append(logp)
            if token_id in config.stop_ids or (config.is_stopped and config.is_stopped(sequence.token_ids)):
                sequence.finish_reason = "stop"
            elif len(sequence.token_ids) == config.max_new_tokens:
                sequence.finish_reason = "length"
            if sequence.finish_reason:
                self.free_sequence(sequence)
                return
            if len(sequence) == config.long_rope_threshold + 1:  # its cached keys have the short RoPE frequencies
                self.preempt(sequence)
                return

    def preempt(self, sequence: Sequence) -> None:
        """It is prefilled again later, with the tokens that it has generated, so its completion does not change."""
        self.free_sequence(sequence)
        self.waiting.appendleft(sequence)

    def free_sequence(self, sequence: Sequence) -> None:
        final_hash = None
        if self.config.cache_completions:
            block_hashes = compute_block_hashes(sequence.get_token_ids()[:-1], sequence.use_long_rope)
            self.block_manager.cache_blocks(sequence.block_table, block_hashes)
            final_hash = block_hashes[-1]
        if self.state_manager:
            self.state_manager.release_slot(sequence.state_slot, final_hash)
        self.block_manager.free_blocks(sequence.block_table)
        sequence.block_table = []
        self.running.remove(sequence)
