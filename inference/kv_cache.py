"""The paged KV cache's tensors."""

import numpy as np
import torch

from model import Transformer
from ops.decode_plan import BLOCK_SIZE


def get_cache_dtype(model: Transformer, use_triton: bool) -> torch.dtype:
    """EmbeddingBagAttention rounds scores to this dtype. They reach the tens, where a bf16 ULP is 1/8.

    With a bias on the keys, as in Qwen2, they can reach the thousands, which is too large for fp16 as well.
    """
    if use_triton or model.dtype == torch.float32:
        return model.dtype
    return torch.float32 if model.arch.qkv_bias else torch.float16


class PagedKVCache:
    """k_cache and v_cache are [attention layers, 1 + block_count, kv_heads, BLOCK_SIZE, head_dim]."""

    def __init__(self, model: Transformer, block_count: int, use_triton: bool) -> None:
        arch = model.arch
        shape = (len(arch.window_by_layer), 1 + block_count, arch.num_kv_heads, BLOCK_SIZE, arch.head_dim)
        self.storage = torch.empty(2, *shape, dtype=get_cache_dtype(model, use_triton), device=model.device)
        self.k_cache, self.v_cache = self.storage
        if not use_triton:  # EmbeddingBagAttention reads each block's keys transposed
            self.k_cache = self.k_cache.view(*shape[:3], arch.head_dim, BLOCK_SIZE).mT
        self.initialized_block_count = 0

    def initialize_blocks(self, max_block: int) -> None:
        """Zero the blocks up to this one at their first use. A masked NaN in unused slots would still propagate."""
        if max_block >= self.initialized_block_count:
            self.storage[:, :, self.initialized_block_count : max_block + 1] = 0
            self.initialized_block_count = max_block + 1

    def release(self) -> None:
        """Return the memory to the driver. Optimizer state allocated inside so large a segment would pin all of it."""
        del self.storage, self.k_cache, self.v_cache
        if torch.cuda.is_available():
            torch.cuda.empty_cache()

    def get_addresses(self) -> np.ndarray:
        """[attention layers, 2]: the address of each layer's k_cache and v_cache."""
        return np.array([(k.data_ptr(), v.data_ptr()) for k, v in zip(self.k_cache, self.v_cache, strict=True)])
