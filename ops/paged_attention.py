"""Paged decode attention without Triton: for a CPU, and for a GPU in fp32 or where Triton cannot build.

An embedding bag is a weighted sum of scattered rows, so it reads the cache's blocks in place. A head's scores on a
block are the rows of the block's transposed keys, weighted by the query. Its output is the rows of the values,
weighted by the softmax.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ops.decode_plan import BLOCK_SIZE


class EmbeddingBagAttention:
    """One decode step's attention. Its indices serve every layer that has this sliding window."""

    def __init__(
        self,
        block_tables: Tensor,
        positions: Tensor,
        sliding_window: int | None,
        num_heads: int,
        num_kv_heads: int,
        head_dim: int,
    ) -> None:
        """block_tables is [B, M], and positions [B] holds the position of each row's query."""
        batch_size, table_width = block_tables.shape

        def arange(size: int) -> Tensor:
            return torch.arange(size, device=positions.device, dtype=torch.int32)

        self.store_blocks = block_tables.gather(1, positions[:, None] // BLOCK_SIZE)[:, 0]
        self.store_slots = positions % BLOCK_SIZE

        distances = positions[:, None] - arange(table_width * BLOCK_SIZE)
        is_visible = distances >= 0
        if sliding_window:
            is_visible &= distances < sliding_window
        self.mask = torch.where(is_visible, 0.0, -torch.inf)[:, None]  # [B, 1, M * BLOCK_SIZE]

        # One bag of keys for each row, head and block. The bag of a block with no visible key is empty.
        has_visible_key = is_visible.view(batch_size, 1, table_width, BLOCK_SIZE).any(-1)
        is_read = has_visible_key.expand(-1, num_heads, -1)  # [B, heads, M]
        kv_heads = arange(num_heads) // (num_heads // num_kv_heads)
        head_blocks = (block_tables.int()[:, None] * num_kv_heads + kv_heads[:, None])[is_read][:, None]
        reads_before = F.pad(is_read.flatten().cumsum(0), (1, 0)).int()
        self.read_bags = is_read.flatten().nonzero()[:, 0]
        self.query_of_bag = self.read_bags // table_width
        self.key_indices = (head_blocks * head_dim + arange(head_dim)).flatten()
        self.key_offsets = reads_before * head_dim
        # One bag of values for each row and head.
        self.value_indices = (head_blocks * BLOCK_SIZE + arange(BLOCK_SIZE)).flatten()
        self.value_offsets = reads_before[::table_width] * BLOCK_SIZE

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor) -> Tensor:
        """Store k and v [B, kv_heads, head_dim], then attend with q [B, heads, head_dim].

        The caches are one layer's, [blocks, kv_heads, BLOCK_SIZE, head_dim]. k_cache.mT must be contiguous.
        """
        batch_size, num_heads, head_dim = q.shape
        k_cache[self.store_blocks, :, self.store_slots] = k.to(k_cache.dtype)
        v_cache[self.store_blocks, :, self.store_slots] = v.to(v_cache.dtype)

        scaled_q = q.to(k_cache.dtype).reshape(-1, head_dim) * head_dim**-0.5
        q_by_bag = scaled_q.index_select(0, self.query_of_bag)
        scores = sum_weighted_rows(k_cache.mT.view(-1, BLOCK_SIZE), self.key_indices, self.key_offsets, q_by_bag)
        self.mask = self.mask.to(scores.dtype)
        weights = scores.view(batch_size, num_heads, -1).add_(self.mask).softmax(-1)

        weights_by_bag = weights.view(-1, BLOCK_SIZE).index_select(0, self.read_bags)
        output = sum_weighted_rows(v_cache.view(-1, head_dim), self.value_indices, self.value_offsets, weights_by_bag)
        return output.view(q.shape).to(q.dtype)


def sum_weighted_rows(matrix: Tensor, indices: Tensor, offsets: Tensor, weights: Tensor) -> Tensor:
    return F.embedding_bag(
        indices, matrix, offsets, mode="sum", per_sample_weights=weights.view(-1), include_last_offset=True
    )
