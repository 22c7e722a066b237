"""The one rule for the size of a rollout's caches: KV blocks, and recurrent states if the model has them."""

from typing import NamedTuple

from inference.block_manager import count_blocks
from inference.kv_cache import get_cache_dtype
from inference.state_cache import get_state_bytes
from model import Transformer
from ops.decode_plan import BLOCK_SIZE
from ops.hardware import get_free_memory

# Of the free memory when a rollout starts. On a GPU the rest is for logits and prefill activations. A CPU's memory
# also serves other programs.
CACHE_MEMORY_FRACTION = {"cuda": 0.7, "cpu": 1 / 16}
SNAPSHOTS_PER_EPISODE = 3  # of its last two prompts, and of its last turn's end


class PromptSize(NamedTuple):
    """Some sequences that an engine will decode. Its caches are no larger than all of them need at once."""

    sequence_count: int
    token_count: int  # in the longest prompt
    shared_token_count: int  # leading tokens that all of these prompts have in common


class CacheSize(NamedTuple):
    block_count: int
    state_count: int  # 0 for a model with no recurrent layers
    blocks_per_sequence: int  # of the longest one


def compute_required_size(prompt_sizes: list[PromptSize], max_decoded_tokens: int, has_turns: bool) -> CacheSize:
    """For all sequences at once, each at its maximum length."""
    block_count = 0
    state_count = 0
    blocks_per_sequence = 0
    for size in prompt_sizes:
        sequence_blocks = count_blocks(size.token_count + max_decoded_tokens)
        shared_blocks = max(size.shared_token_count - 1, 0) // BLOCK_SIZE
        block_count += shared_blocks + size.sequence_count * (sequence_blocks - shared_blocks)
        snapshot_count = SNAPSHOTS_PER_EPISODE * size.sequence_count if has_turns else min(shared_blocks, 1)
        state_count += size.sequence_count + snapshot_count
        blocks_per_sequence = max(blocks_per_sequence, sequence_blocks)
    return CacheSize(block_count, state_count, blocks_per_sequence)


def fit_to_memory(required: CacheSize, model: Transformer, use_triton: bool, rollout_tokens: int) -> CacheSize:
    """Shrink both caches by the same factor, to no less than one sequence.

    The budget is the memory of `rollout_tokens` tokens' keys and values if that is set, and otherwise what is free now.
    """
    token_bytes = model.arch.kv_elements_per_token * get_cache_dtype(model, use_triton).itemsize
    state_bytes = get_state_bytes(model)
    budget_bytes = rollout_tokens * token_bytes
    if not rollout_tokens:
        budget_bytes = int(CACHE_MEMORY_FRACTION[model.device.type] * get_free_memory())
    required_bytes = required.block_count * BLOCK_SIZE * token_bytes + required.state_count * state_bytes

    def shrink(count: int, min_count: int) -> int:
        return max(count * min(budget_bytes, required_bytes) // max(required_bytes, 1), min_count)

    return required._replace(
        block_count=shrink(required.block_count, required.blocks_per_sequence),
        state_count=shrink(required.state_count, 1) if state_bytes else 0,
    )
