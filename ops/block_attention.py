"""Tree attention from plain matmuls, one block of queries at a time: for a CPU, and for fp32 on a GPU.

On a CPU, torch's own attention kernel does not use bf16 instructions.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ops.layers import to_device
from packing import PrefixTree

QUERY_BLOCK_SIZE = 128


class QueryBlock(NamedTuple):
    query_slice: slice
    key_indices: Tensor  # [K] the keys that any of the Q queries attends to
    mask: Tensor  # [Q, 1, K'] additive, for the last K' keys. Every query attends to the keys before those.
    key_runs: list[tuple[slice, slice]]  # runs of consecutive keys, as (slice of the tree, slice of key_indices)


def build_query_blocks(
    tree: PrefixTree, query_indices: np.ndarray, sliding_window: int | None, device: torch.device
) -> list[QueryBlock]:
    blocks = []
    for start in range(0, len(query_indices), QUERY_BLOCK_SIZE):
        query_slice = slice(start, start + QUERY_BLOCK_SIZE)
        blocks.append(build_query_block(tree, query_indices, query_slice, sliding_window, device))
    # Largest first, so that each block's buffers fit in the memory that the previous one freed.
    return sorted(blocks, key=lambda block: -len(block.key_indices))


def build_query_block(
    tree: PrefixTree, query_indices: np.ndarray, query_slice: slice, sliding_window: int | None, device: torch.device
) -> QueryBlock:
    queries = query_indices[query_slice, None]
    keys = tree.get_visible_key_indices(queries.min(), queries.max() + 1)
    is_visible = (keys <= queries) & (queries < tree.subtree_end[keys])
    if sliding_window is not None:
        is_visible &= tree.positions[queries] - tree.positions[keys] < sliding_window
        is_used = is_visible.any(0)
        keys = keys[is_used]
        is_visible = is_visible[:, is_used]

    key_runs = []
    run_starts = np.flatnonzero(np.diff(keys) > 1) + 1
    for first, end in itertools.pairwise([0, *run_starts, len(keys)]):
        key_runs.append((slice(keys[first], keys[end - 1] + 1), slice(first, end)))

    # oneDNN generates and caches a kernel for every new shape, so pad to one of eight key counts per power of 2.
    granularity = max(32, 2 ** len(keys).bit_length() // 16)
    padding = -len(keys) % granularity
    keys = np.pad(keys, (0, padding))
    is_visible = np.pad(is_visible, ((0, 0), (0, padding)))

    unmasked_key_count = is_visible.all(0).cumprod().sum()
    mask = np.where(is_visible[:, None, unmasked_key_count:], np.float32(0), -np.inf)
    return QueryBlock(query_slice, to_device(keys, device), to_device(mask, device), key_runs)


@contextmanager
def allow_bf16_matmul(input_dtype: torch.dtype) -> Iterator[None]:
    """An fp32 matmul of values that were upcast from bf16 can use bf16 instructions losslessly, and return fp32."""
    matmul: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined, unused-ignore]
    previous_precision = matmul.fp32_precision
    if input_dtype == torch.bfloat16:
        matmul.fp32_precision = "bf16"
    try:
        yield
    finally:
        matmul.fp32_precision = previous_precision


def compute_attention_weights(q: Tensor, k: Tensor, mask: Tensor) -> Tensor:
    """q [kv_heads, Q * group, head_dim] and k [kv_heads, K, head_dim] -> [kv_heads, Q * group, K] in fp32.

    Scores reach the tens, where a bf16 ULP is 1/8, so they must not be rounded before the softmax.
    """
    with allow_bf16_matmul(q.dtype):
        scores = q.float() @ k.float().mT
    scores *= q.shape[-1] ** -0.5
    first_masked_key = k.shape[1] - mask.shape[-1]
    scores.unflatten(1, (len(mask), -1))[..., first_masked_key:] += mask
    return torch.softmax(scores, -1, out=scores)


def group_heads(x: Tensor, kv_heads: int) -> Tensor:
    """[Q, heads, head_dim] -> [kv_heads, Q * group, head_dim]: the heads of one KV head become rows of one matmul."""
    return x.unflatten(1, (kv_heads, -1)).transpose(0, 1).flatten(1, 2).contiguous()


def ungroup_heads(x: Tensor, out: Tensor) -> None:
    """The inverse of group_heads, written to `out`."""
    out.unflatten(1, (len(x), -1)).copy_(x.unflatten(1, (len(out), -1)).transpose(0, 1))


class BlockAttention(torch.autograd.Function):
    """Backward recomputes each block's attention weights, so memory is linear in T."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, blocks: list[QueryBlock]) -> Tensor:
        k = k.transpose(0, 1).contiguous()  # [kv_heads, T, head_dim]
        v = v.transpose(0, 1).contiguous()
        output = q.new_empty(q.shape)
        for block in blocks:
            q_block = group_heads(q[block.query_slice], len(k))
            weights = compute_attention_weights(q_block, k.index_select(1, block.key_indices), block.mask)
            output_block = weights.to(v.dtype) @ v.index_select(1, block.key_indices)
            ungroup_heads(output_block, out=output[block.query_slice])
        ctx.save_for_backward(q, k, v)
        ctx.blocks = blocks
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:  # type: ignore[override, unused-ignore]
        q, k, v = ctx.saved_tensors
        grad_q = q.new_empty(q.shape)
        grad_k, grad_v = torch.zeros(2, *k.shape, device=k.device)
        for block in ctx.blocks:
            q_block = group_heads(q[block.query_slice], len(k))
            grad_output_block = group_heads(grad_output[block.query_slice], len(k))
            k_block = k.index_select(1, block.key_indices)
            v_block = v.index_select(1, block.key_indices)

            weights = compute_attention_weights(q_block, k_block, block.mask)
            grad_weights = (grad_output_block @ v_block.mT).float()
            grad_scores = torch._softmax_backward_data(grad_weights, weights, -1, torch.float32).to(q.dtype)

            ungroup_heads(grad_scores @ k_block, out=grad_q[block.query_slice])
            grad_k_block = grad_scores.mT @ q_block
            grad_v_block = weights.to(q.dtype).mT @ grad_output_block
            for tree_slice, block_slice in block.key_runs:
                grad_k[:, tree_slice].add_(grad_k_block[:, block_slice])
                grad_v[:, tree_slice].add_(grad_v_block[:, block_slice])
        scale = q.shape[-1] ** -0.5
        grad_q *= scale
        grad_k *= scale
        return grad_q, grad_k.transpose(0, 1).to(q.dtype), grad_v.transpose(0, 1).to(q.dtype), None
