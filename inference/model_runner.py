"""Runs the model on what the scheduler selects: prefill as one prefix tree, and decode against the paged KV cache."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from batch import build_tree_inputs
from errors import UserError
from inference.inference_model import InferenceModel
from inference.kv_cache import PagedKVCache
from inference.sampler import SamplingParams, sample_tokens
from inference.scheduler import SchedulerConfig
from inference.sequence import Sequence
from inference.state_cache import StateCache
from model import MixerFn
from ops.decode_plan import BLOCK_SIZE, plan_decode
from ops.layers import to_device
from ops.paged_attention import EmbeddingBagAttention
from packing import PrefixTree, build_tree
from shard import is_sharded

Sampled = tuple[list[list[int]], list[list[float]]]  # for each sequence, its new token ids and their log-probs


class PrefillPlan(NamedTuple):
    """Which tokens of a prefill's tree are computed, and which are read from the KV cache."""

    query_indices: np.ndarray  # [Q] the tree indices of the computed tokens
    reads: np.ndarray  # [3, T - Q] the tree index, block and slot of each other token
    writes: np.ndarray  # [3, n] the same for each slot to fill. Each sequence has its own copy of a partial block.
    last_queries: np.ndarray  # [sequences] which query is each sequence's last token


class DecodeState(NamedTuple):
    """All that the decode steps between two syncs read and write. They update it in place, as a CUDA graph requires."""

    tokens: Tensor  # [B] each row's last token
    positions: Tensor  # [B] that token's position
    use_long_rope: Tensor  # [B]
    block_tables: Tensor  # [B, M]
    state_slots: Tensor  # [B]
    uniforms: Tensor  # [B, steps]
    step_index: Tensor  # [1]
    sampled_ids: Tensor  # [B, steps]
    sampled_logps: Tensor  # [B, steps]
    # The Triton kernel's inputs, which are empty without it.
    work_items: Tensor
    split_counts: Tensor
    cache_addresses: Tensor


class ModelRunner:
    def __init__(
        self, inference_model: InferenceModel, config: SchedulerConfig, blocks_per_sequence: int, params: SamplingParams
    ) -> None:
        self.inference_model = inference_model
        self.model = inference_model.transformer
        self.params = params
        self.steps_per_sync = config.steps_per_sync
        self.max_blocks_per_sequence = blocks_per_sequence
        self.kv_cache = PagedKVCache(self.model, config.block_count, inference_model.use_triton)
        self.state_cache = StateCache(self.model, config.state_count) if config.state_count else None
        self.prefill_token_count = 0

    def release_caches(self) -> None:
        if self.state_cache and self.inference_model.cuda_graphs:
            self.inference_model.cuda_graphs.clear()  # the graphs hold the states' addresses
        self.state_cache = None
        self.kv_cache.release()

    def prefill(self, sequences: list[Sequence]) -> Sampled:
        """Compute the tokens that the prefix cache lacks, and sample the next token of each sequence."""
        device = self.model.device
        tree = build_tree(
            [sequence.get_token_ids() for sequence in sequences], [sequence.use_long_rope for sequence in sequences]
        )
        plan = plan_prefill(sequences, tree)
        self.prefill_token_count += len(plan.query_indices)
        self.kv_cache.initialize_blocks(int(plan.writes[1].max()))
        inputs = build_tree_inputs(self.model, tree, plan.query_indices)
        query_indices, reads, writes, last_queries = (to_device(array, device) for array in plan)

        def exchange_with_cache(new_entries: Tensor, cache: Tensor) -> Tensor:
            """The queries' keys or values -> those of the whole tree. The new ones are stored.

            Reading comes first, because a copied block may since have been allocated to one of these sequences.
            """
            entries = new_entries
            if reads.shape[1]:
                entries = new_entries.new_empty(len(tree.tokens), *new_entries.shape[1:])
                entries[query_indices] = new_entries
                entries[reads[0]] = cache[reads[1], :, reads[2]].to(entries.dtype)
            cache[writes[1], :, writes[2]] = entries[writes[0]].to(cache.dtype)
            return entries

        def attend(attention_fn: Any, cache_index: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            k = exchange_with_cache(k, self.kv_cache.k_cache[cache_index])
            v = exchange_with_cache(v, self.kv_cache.v_cache[cache_index])
            return attention_fn(q, k, v)

        def head_fn(hidden: Tensor, weight: Tensor) -> Tensor:
            return self.inference_model.compute_logits(hidden[last_queries], weight)

        attention_fns: dict[int, MixerFn] = {}
        for cache_index, (layer, attention_fn) in enumerate(inputs.attention_fns.items()):
            attention_fns[layer] = partial(attend, attention_fn, cache_index)
        if self.state_cache:
            attention_fns |= self.state_cache.make_prefill_fns(sequences, tree, plan.query_indices)
        logits = self.model(inputs.tokens, inputs.positions, inputs.use_long_rope, attention_fns, head_fn)
        uniforms = np.array([sequence.get_next_uniforms(1) for sequence in sequences])
        token_ids, logps = sample_tokens(logits, to_device(uniforms, device), self.params)
        return read_sampled(token_ids[:, None], logps[:, None])

    def decode(self, sequences: list[Sequence]) -> Sampled:
        """Sample `steps_per_sync` tokens for each sequence."""
        state = self.prepare_decode(sequences)
        graphs = self.inference_model.cuda_graphs
        if graphs:
            state = graphs.run(self.run_decode_step, state, self.steps_per_sync, constants=self.params)
        else:
            # Inference mode makes each operator cheaper. But FSDP reuses the tensors that it gathers for training.
            with torch.inference_mode(not is_sharded(self.model)), torch.no_grad():
                for _ in range(self.steps_per_sync):
                    self.run_decode_step(state)
        return read_sampled(state.sampled_ids[: len(sequences)], state.sampled_logps[: len(sequences)])

    def prepare_decode(self, sequences: list[Sequence]) -> DecodeState:
        """Padded, because each new shape costs a CUDA graph, or on a CPU new oneDNN kernels."""
        arch = self.model.arch
        if self.inference_model.cuda_graphs:
            batch_size = pad_to_bucket(len(sequences), buckets_per_doubling=1)
            table_width = pad_to_bucket(self.max_blocks_per_sequence, buckets_per_doubling=1)
        else:
            batch_size = pad_to_bucket(len(sequences), buckets_per_doubling=8)
            longest_table = max(len(sequence.block_table) for sequence in sequences)
            table_width = pad_to_bucket(longest_table, buckets_per_doubling=8)

        tokens, positions, use_long_rope, state_slots = np.zeros((4, batch_size), np.int64)
        block_tables = np.zeros((batch_size, table_width), np.int64)
        uniforms = np.ones((batch_size, self.steps_per_sync), np.float32)
        for row, sequence in enumerate(sequences):
            tokens[row] = sequence.token_ids[-1]
            positions[row] = len(sequence) - 1
            use_long_rope[row] = sequence.use_long_rope
            state_slots[row] = sequence.state_slot
            block_tables[row, : len(sequence.block_table)] = sequence.block_table
            uniforms[row] = sequence.get_next_uniforms(self.steps_per_sync)
        self.kv_cache.initialize_blocks(int(block_tables.max()))

        arrays: list[np.ndarray] = [tokens, positions, use_long_rope, block_tables, state_slots, uniforms]
        arrays += [np.zeros(1, np.int64), np.zeros(uniforms.shape, np.int64), np.zeros_like(uniforms)]
        if self.inference_model.use_triton:
            arrays += plan_decode(block_tables, positions, len(sequences), arch.num_heads, arch.num_kv_heads)
            arrays.append(self.kv_cache.get_addresses())
        else:
            arrays += [np.zeros(0)] * 3
        return DecodeState(*(to_device(array, self.model.device) for array in arrays))

    def run_decode_step(self, state: DecodeState) -> None:
        """Sample one token for every row. Nothing here may read a value back to the host."""
        attention_fns = self.make_decode_attention(state)
        if self.state_cache:
            attention_fns |= self.state_cache.make_decode_fns(state.state_slots)
        logits = self.model(
            state.tokens, state.positions, state.use_long_rope, attention_fns, self.inference_model.compute_logits
        )
        token_ids, logps = sample_tokens(logits, state.uniforms.index_select(1, state.step_index), self.params)
        state.sampled_ids.index_copy_(1, state.step_index, token_ids[:, None])
        state.sampled_logps.index_copy_(1, state.step_index, logps[:, None])
        state.tokens.copy_(token_ids)
        state.positions.add_(1)
        state.step_index.add_(1)

    def make_decode_attention(self, state: DecodeState) -> dict[int, MixerFn]:
        """For each attention layer, a function that stores the new keys and values and attends to the cache."""
        arch = self.model.arch
        attention_fns: dict[int, MixerFn] = {}
        if self.inference_model.use_triton:
            from ops.decode_kernel import paged_attention_triton  # Triton is not installed on every platform

            for cache_index, (layer, window) in enumerate(arch.window_by_layer.items()):
                attention_fns[layer] = partial(
                    paged_attention_triton,
                    cache_addresses=state.cache_addresses[cache_index],
                    block_tables=state.block_tables,
                    positions=state.positions,
                    work_items=state.work_items,
                    split_counts=state.split_counts,
                    sliding_window=window,
                )
            return attention_fns

        attention_by_window = {}
        for window in set(arch.window_by_layer.values()):
            attention_by_window[window] = EmbeddingBagAttention(
                state.block_tables, state.positions, window, arch.num_heads, arch.num_kv_heads, arch.head_dim
            )
        for cache_index, (layer, window) in enumerate(arch.window_by_layer.items()):
            attention_fns[layer] = partial(
                attention_by_window[window],
                k_cache=self.kv_cache.k_cache[cache_index],
                v_cache=self.kv_cache.v_cache[cache_index],
            )
        return attention_fns


def plan_prefill(sequences: list[Sequence], tree: PrefixTree) -> PrefillPlan:
    """A token is computed if any sequence lacks it, and otherwise read where the first sequence found it.

    So no block is read that this very prefill has yet to write.
    """
    is_query = np.zeros(len(tree.tokens), bool)
    cache_blocks = np.zeros(len(tree.tokens), np.int64)
    writes = []
    for sequence, path in zip(reversed(sequences), reversed(tree.paths), strict=True):
        blocks = np.repeat(sequence.block_table, BLOCK_SIZE)[: len(path)]
        shared_count = sequence.cached_token_count // BLOCK_SIZE * BLOCK_SIZE
        cache_blocks[path[:shared_count]] = blocks[:shared_count]
        if sequence.copied_block is not None:
            cache_blocks[path[shared_count : sequence.cached_token_count]] = sequence.copied_block
        is_query[path[sequence.prefill_start :]] = True
        written = path[shared_count:]
        writes.append([written, blocks[shared_count:], tree.positions[written] % BLOCK_SIZE])
    query_indices = np.flatnonzero(is_query)
    read_indices = np.flatnonzero(~is_query)
    return PrefillPlan(
        query_indices=query_indices,
        reads=np.stack([read_indices, cache_blocks[read_indices], tree.positions[read_indices] % BLOCK_SIZE]),
        writes=np.concatenate(writes, axis=1),
        last_queries=np.searchsorted(query_indices, [path[-1] for path in tree.paths]),
    )


def read_sampled(token_ids: Tensor, logps: Tensor) -> Sampled:
    """This synchronizes with the GPU."""
    logps = logps.cpu()
    if logps.isnan().any():
        raise UserError("the model's logits are not finite, so it cannot generate. Was lr too high?")
    return token_ids.tolist(), logps.tolist()


def pad_to_bucket(size: int, buckets_per_doubling: int) -> int:
    next_power_of_2 = 2 ** (size - 1).bit_length()
    granularity = max(next_power_of_2 // 2 // buckets_per_doubling, 1)
    return math.ceil(size / granularity) * granularity
