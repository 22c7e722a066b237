"""Attention over a prefix tree in depth-first order: token i attends to token j if j <= i < subtree_end[j].

In bf16 on an NVIDIA GPU it runs on torch's FlashAttention kernel, and otherwise on block_attention.py.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ops.block_attention import BlockAttention, build_query_blocks
from ops.layers import to_device
from packing import PrefixTree

# q [T, heads, head_dim], k and v [T, kv_heads, head_dim] -> [T, heads, head_dim]
AttentionFn = Callable[[Tensor, Tensor, Tensor], Tensor]


def make_tree_attention(
    tree: PrefixTree,
    query_indices: np.ndarray,
    sliding_window: int | None,
    head_dim: int,
    device: torch.device,
    dtype: torch.dtype,
) -> AttentionFn:
    """One function serves every layer that has this sliding window.

    Its k and v cover the whole tree, and its q the tokens at the ascending `query_indices`.
    """
    if supports_flash_attention(head_dim, device, dtype):
        metadata = build_varlen_metadata(tree, query_indices, device)
        return lambda q, k, v: FlashAttention.apply(q, k, v, metadata, sliding_window)
    blocks = build_query_blocks(tree, query_indices, sliding_window, device)
    return lambda q, k, v: BlockAttention.apply(q, k, v, blocks)


def supports_flash_attention(head_dim: int, device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cuda" or dtype != torch.bfloat16:
        return False
    if head_dim % 8 != 0 or head_dim > 256:
        return False
    # ROCm's device type is "cuda" too, but its kernel aligns the causal mask top-left, and a tree needs bottom-right.
    return torch.version.cuda is not None and torch.cuda.get_device_capability(device) >= (8, 0)


class VarlenMetadata(NamedTuple):
    """Each branch of the tree (a run in which every token is the child of the previous one) as a varlen sequence."""

    key_indices: Tensor  # the keys of all branches, concatenated: a branch's ancestors, then its own tokens
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int


def build_varlen_metadata(tree: PrefixTree, query_indices: np.ndarray, device: torch.device) -> VarlenMetadata:
    is_child_of_previous = (np.diff(query_indices) == 1) & (np.diff(tree.positions[query_indices]) == 1)
    branch_starts = np.flatnonzero(~is_child_of_previous) + 1
    cu_seqlens_q = np.array([0, *branch_starts, len(query_indices)], np.int32)
    keys_by_branch = []
    for branch in np.split(query_indices, branch_starts):
        keys_by_branch.append(tree.get_visible_key_indices(branch[0], branch[-1] + 1))
    seqlens_k = [len(keys) for keys in keys_by_branch]
    return VarlenMetadata(
        key_indices=to_device(np.concatenate(keys_by_branch), device),
        cu_seqlens_q=to_device(cu_seqlens_q, device),
        cu_seqlens_k=to_device(np.cumsum([0, *seqlens_k], dtype=np.int32), device),
        max_seqlen_q=max(int(np.diff(cu_seqlens_q).max()), 2),  # at 1 the kernel switches to its decoding layout
        max_seqlen_k=max(seqlens_k),
    )


class FlashAttention(torch.autograd.Function):
    """Causal varlen attention in which each branch's queries are aligned with the last of its keys.

    Shared keys are copied for each branch. The public varlen_attn would save every layer's copies for backward. This
    calls the kernels under it and copies again in backward, so that only one layer's copies exist at a time.
    """

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, metadata: VarlenMetadata, sliding_window: int | None
    ) -> Tensor:
        ctx.key_indices = metadata.key_indices
        ctx.kernel_options = {
            "cum_seq_q": metadata.cu_seqlens_q,
            "cum_seq_k": metadata.cu_seqlens_k,
            "max_q": metadata.max_seqlen_q,
            "max_k": metadata.max_seqlen_k,
            "dropout_p": 0.0,
            "is_causal": True,
            "window_size_left": sliding_window - 1 if sliding_window else -1,
            "window_size_right": 0,
        }
        output, lse, rng_state, unused, _ = torch.ops.aten._flash_attention_forward(
            q, k[ctx.key_indices], v[ctx.key_indices], return_debug_mask=False, **ctx.kernel_options
        )
        ctx.save_for_backward(q, k, v, output, lse, rng_state, unused)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:  # type: ignore[override, unused-ignore]
        q, k, v, output, lse, rng_state, unused = ctx.saved_tensors
        grad_q, grad_key_copies, grad_value_copies = torch.ops.aten._flash_attention_backward(
            grad_output.contiguous(),
            q,
            k[ctx.key_indices],
            v[ctx.key_indices],
            output,
            lse,
            rng_state=rng_state,
            unused=unused,
            **ctx.kernel_options,
        )

        def sum_over_copies(grad_copies: Tensor) -> Tensor:
            total = torch.zeros_like(k, dtype=torch.float32)
            return total.index_add_(0, ctx.key_indices, grad_copies.float()).to(k.dtype)

        return grad_q, sum_over_copies(grad_key_copies), sum_over_copies(grad_value_copies), None, None
