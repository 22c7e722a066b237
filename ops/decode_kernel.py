"""Paged decode attention in Triton, which reads a shared prefix once. decode_plan.py builds its work table.

The first kernel attends to the cached keys, one split at a time. The second merges the splits, adds the current token,
and stores that token's key and value in the cache. All shapes are static, so a CUDA graph can capture both.
"""
# mypy: disable-error-code="var-annotated"

import torch
import triton
import triton.language as tl
from torch import Tensor

from ops.decode_plan import BLOCK_SIZE, QUERIES_PER_TILE, UNBOUNDED, get_max_splits

KEY_TILE_BYTES = 8192  # three pipeline stages of keys and values then fit in any GPU's shared memory
MIN_DOT_SIZE = 16  # of each dimension of tl.dot
SPLITS_PER_MERGE_STEP = 8
ATTEND_LAUNCH_OPTIONS = {"num_warps": 4, "num_stages": 3}


@triton.jit
def load_cache_pointers(cache_addresses: tl.tensor, dtype: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The cache's address is read from memory, so that a CUDA graph stays valid when the cache is reallocated."""
    k_cache = tl.load(cache_addresses).to(tl.pointer_type(dtype))
    v_cache = tl.load(cache_addresses + 1).to(tl.pointer_type(dtype))
    return tl.multiple_of(k_cache, 16), tl.multiple_of(v_cache, 16)


@triton.jit
def attend_kernel(
    q_pointer: tl.tensor,
    cache_addresses: tl.tensor,
    block_tables: tl.tensor,
    positions_pointer: tl.tensor,
    work_items: tl.tensor,
    partial_outputs: tl.tensor,
    partial_lse: tl.tensor,
    q_stride: int,
    table_stride: int,
    sliding_window: int,
    NUM_KV_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    KEYS_PER_STEP: tl.constexpr,
    QUERIES_OF_ONE_ROW: tl.constexpr,
    QUERIES_OF_TILE: tl.constexpr,
) -> None:
    """One program per KV head and work item. It writes each query's softmax-weighted values and their log-sum-exp."""
    kv_head = tl.program_id(0)
    item = work_items + tl.program_id(1) * 5
    first_row = tl.load(item)
    row_count = tl.load(item + 1)
    key_start = tl.load(item + 2)
    key_stop = tl.load(item + 3)
    split_index = tl.load(item + 4)
    k_cache, v_cache = load_cache_pointers(cache_addresses, q_pointer.dtype.element_ty)
    block_table = block_tables + first_row * table_stride

    # The body is compiled twice, so that a single row does not pay for a full tile of queries.
    for is_tile in tl.static_range(2):
        if (row_count > 0) & ((row_count > 1) == is_tile):
            queries = tl.arange(0, QUERIES_OF_TILE if is_tile else QUERIES_OF_ONE_ROW)
            rows = first_row + queries // GROUP_SIZE
            heads = kv_head * GROUP_SIZE + queries % GROUP_SIZE
            is_query = queries < row_count * GROUP_SIZE
            dims = tl.arange(0, PADDED_HEAD_DIM)[None, :]
            query_mask = is_query[:, None] & (dims < HEAD_DIM)
            q = tl.load(q_pointer + rows[:, None] * q_stride + heads[:, None] * HEAD_DIM + dims, query_mask, 0.0)

            positions = tl.load(positions_pointer + rows, is_query, 0).to(tl.int32)
            first_visible = tl.maximum(positions + 1 - sliding_window, 0)
            earliest_visible = tl.min(tl.where(is_query, first_visible, key_stop))
            start = tl.maximum(key_start, earliest_visible // KEYS_PER_STEP * KEYS_PER_STEP)
            stop = tl.minimum(key_stop, tl.max(positions))

            running_max = tl.full(queries.shape, -1e30, tl.float32)
            running_sum = tl.zeros(queries.shape, tl.float32)
            output = tl.zeros(q.shape, tl.float32)
            for step_start in range(start, stop, KEYS_PER_STEP):
                block = tl.load(block_table + step_start // BLOCK_SIZE).to(tl.int64)
                slots = step_start % BLOCK_SIZE + tl.arange(0, KEYS_PER_STEP)
                offsets = (block * NUM_KV_HEADS + kv_head) * BLOCK_SIZE * HEAD_DIM + slots[:, None] * HEAD_DIM + dims
                keys = step_start + tl.arange(0, KEYS_PER_STEP)
                key_mask = (keys < stop)[:, None] & (dims < HEAD_DIM)
                k = tl.load(k_cache + offsets, key_mask, 0.0)
                v = tl.load(v_cache + offsets, key_mask, 0.0)

                scores = tl.dot(q, tl.trans(k)) * HEAD_DIM**-0.5
                is_visible = (keys < stop)[None, :] & (keys[None, :] >= first_visible[:, None])
                scores = tl.where(is_visible, scores, float("-inf"))
                new_max = tl.maximum(running_max, tl.max(scores, 1))
                weights = tl.exp(scores - new_max[:, None])
                rescale = tl.exp(running_max - new_max)
                running_sum = running_sum * rescale + tl.sum(weights, 1)
                output = output * rescale[:, None] + tl.dot(weights.to(v.dtype), v)
                running_max = new_max

            running_sum = tl.maximum(running_sum, 1e-30)  # a split outside the window gets a weight of 0
            partials = (rows * NUM_KV_HEADS * GROUP_SIZE + heads) * MAX_SPLITS + split_index
            tl.store(partial_outputs + partials[:, None] * HEAD_DIM + dims, output / running_sum[:, None], query_mask)
            tl.store(partial_lse + partials, running_max + tl.log(running_sum), is_query)


@triton.jit
def merge_and_store_kernel(
    q_pointer: tl.tensor,
    k_pointer: tl.tensor,
    v_pointer: tl.tensor,
    cache_addresses: tl.tensor,
    block_tables: tl.tensor,
    positions_pointer: tl.tensor,
    split_counts: tl.tensor,
    partial_outputs: tl.tensor,
    partial_lse: tl.tensor,
    output_pointer: tl.tensor,
    q_stride: int,
    k_stride: int,
    v_stride: int,
    table_stride: int,
    NUM_KV_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    SPLITS_PER_STEP: tl.constexpr,
) -> None:
    """One program per query head and row."""
    head = tl.program_id(0)
    row = tl.program_id(1)
    kv_head = head // GROUP_SIZE
    query = row * NUM_KV_HEADS * GROUP_SIZE + head
    dims = tl.arange(0, PADDED_HEAD_DIM)
    is_dim = dims < HEAD_DIM
    q = tl.load(q_pointer + row * q_stride + head * HEAD_DIM + dims, is_dim, 0.0)
    k = tl.load(k_pointer + row * k_stride + kv_head * HEAD_DIM + dims, is_dim, 0.0)
    v = tl.load(v_pointer + row * v_stride + kv_head * HEAD_DIM + dims, is_dim, 0.0)

    # The online softmax starts from the current token.
    running_max = tl.sum(q.to(tl.float32) * k.to(tl.float32)) * HEAD_DIM**-0.5
    running_sum = tl.full([], 1.0, tl.float32)
    output = v.to(tl.float32)
    split_count = tl.load(split_counts + row)
    for first_split in range(0, split_count, SPLITS_PER_STEP):
        splits = first_split + tl.arange(0, SPLITS_PER_STEP)
        partials = query * MAX_SPLITS + splits
        lse = tl.load(partial_lse + partials, splits < split_count, float("-inf"))
        mask = (splits < split_count)[:, None] & is_dim[None, :]
        values = tl.load(partial_outputs + partials[:, None] * HEAD_DIM + dims[None, :], mask, 0.0)
        new_max = tl.maximum(running_max, tl.max(lse))
        weights = tl.exp(lse - new_max)
        rescale = tl.exp(running_max - new_max)
        running_sum = running_sum * rescale + tl.sum(weights)
        output = output * rescale + tl.sum(values * weights[:, None], 0)
        running_max = new_max
    tl.store(output_pointer + query * HEAD_DIM + dims, output / running_sum, is_dim)

    if head % GROUP_SIZE == 0:
        k_cache, v_cache = load_cache_pointers(cache_addresses, k_pointer.dtype.element_ty)
        position = tl.load(positions_pointer + row)
        block = tl.load(block_tables + row * table_stride + position // BLOCK_SIZE).to(tl.int64)
        offsets = ((block * NUM_KV_HEADS + kv_head) * BLOCK_SIZE + position % BLOCK_SIZE) * HEAD_DIM + dims
        tl.store(k_cache + offsets, k, is_dim)
        tl.store(v_cache + offsets, v, is_dim)


def get_kernel_constants(
    batch_size: int, num_heads: int, num_kv_heads: int, head_dim: int, dtype: torch.dtype
) -> tuple[dict[str, int], dict[str, int]]:
    """The compile-time arguments of attend_kernel, and those of merge_and_store_kernel."""
    group_size = num_heads // num_kv_heads
    padded_head_dim = max(triton.next_power_of_2(head_dim), MIN_DOT_SIZE)
    keys_per_step = KEY_TILE_BYTES // (padded_head_dim * dtype.itemsize)
    common = {
        "NUM_KV_HEADS": num_kv_heads,
        "GROUP_SIZE": group_size,
        "HEAD_DIM": head_dim,
        "PADDED_HEAD_DIM": padded_head_dim,
        "BLOCK_SIZE": BLOCK_SIZE,
        "MAX_SPLITS": get_max_splits(batch_size),
    }
    attend_constants = {
        "KEYS_PER_STEP": min(max(keys_per_step, MIN_DOT_SIZE), BLOCK_SIZE),
        "QUERIES_OF_ONE_ROW": max(triton.next_power_of_2(group_size), MIN_DOT_SIZE),
        "QUERIES_OF_TILE": QUERIES_PER_TILE,
    }
    return common | attend_constants, common | {"SPLITS_PER_STEP": SPLITS_PER_MERGE_STEP}


def paged_attention_triton(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cache_addresses: Tensor,
    block_tables: Tensor,
    positions: Tensor,
    work_items: Tensor,
    split_counts: Tensor,
    sliding_window: int | None,
) -> Tensor:
    """Attend with q [B, heads, head_dim] to the cache and to k and v [B, kv_heads, head_dim], and store those.

    cache_addresses [2] holds the addresses of one layer's k_cache and v_cache, which are
    [blocks, kv_heads, BLOCK_SIZE, head_dim] in q's dtype.
    """
    batch_size, num_heads, head_dim = q.shape
    num_kv_heads = k.shape[1]
    q, k, v = (x if x[0].is_contiguous() else x.contiguous() for x in (q, k, v))
    attend_constants, merge_constants = get_kernel_constants(batch_size, num_heads, num_kv_heads, head_dim, q.dtype)
    partial_lse = q.new_empty(batch_size, num_heads, get_max_splits(batch_size), dtype=torch.float32)
    partial_outputs = partial_lse.new_empty(*partial_lse.shape, head_dim)
    output = q.new_empty(q.shape)
    attend_kernel[(num_kv_heads, len(work_items))](
        q,
        cache_addresses,
        block_tables,
        positions,
        work_items,
        partial_outputs,
        partial_lse,
        q.stride(0),
        block_tables.stride(0),
        sliding_window or UNBOUNDED,
        **attend_constants,
        **ATTEND_LAUNCH_OPTIONS,
    )
    merge_and_store_kernel[(num_heads, batch_size)](
        q,
        k,
        v,
        cache_addresses,
        block_tables,
        positions,
        split_counts,
        partial_outputs,
        partial_lse,
        output,
        q.stride(0),
        k.stride(0),
        v.stride(0),
        block_tables.stride(0),
        **merge_constants,
        num_warps=1,
    )
    return output
