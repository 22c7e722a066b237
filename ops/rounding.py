"""Dithered rounding to bf16: add a fixed random offset of less than half a ULP, then round to nearest.

Pretrained weights are exact bf16 values, so plain rounding would hide any update below half a ULP. A dithered weight
still rounds to the same value, but is a random distance from the next one. An update of 1% of a ULP therefore moves
1% of the weights, and the rounded model follows the master weights on average.

Master weights are dithered once, on loading, so every later cast is a plain one and a step pays nothing.
"""

import math
import zlib
from functools import cache

import numpy as np
import torch
from torch import Tensor

HALF_ULP = 2**15  # of bf16, which is the upper 16 bits of fp32
PERIOD = 2 * HALF_ULP - 1
CHUNK_SIZE = 4 * PERIOD  # small enough to stay in a CPU's cache
FP32_EXPONENT_MASK = 0x7F800000


@cache
def get_dither_table(seed: int, device: torch.device) -> Tensor:
    """A random permutation of all offsets, repeated so that CHUNK_SIZE of them can be read from any start."""
    offsets = np.arange(1 - HALF_ULP, HALF_ULP, dtype=np.int32)
    permuted = np.random.default_rng(seed).permutation(offsets)
    return torch.from_numpy(np.resize(permuted, CHUNK_SIZE + PERIOD)).to(device)


def add_dither(weight: Tensor, seed: int, name: str, first_row: int = 0) -> Tensor:
    """Dither contiguous fp32 rows of the weight `name` in place. The result does not depend on the sharding."""
    first_element = first_row * math.prod(weight.shape[1:])
    start = (zlib.crc32(name.encode()) + first_element) % PERIOD
    offsets = get_dither_table(seed, weight.device)[start:]
    for bits in weight.view(-1).view(torch.int32).split(CHUNK_SIZE):
        is_normal = (bits & FP32_EXPONENT_MASK).clamp_(max=1)  # zeros stay zero: bf16 loses no update to them
        bits.addcmul_(is_normal, offsets[: len(bits)])
    return weight


def cast_with_dither(weight: Tensor, dtype: torch.dtype, seed: int, name: str, first_row: int = 0) -> Tensor:
    """Cast rows of a weight that is not dithered yet."""
    if dtype == torch.bfloat16 and weight.dtype != dtype:
        fp32_copy = weight.to(torch.float32, copy=True).contiguous()
        weight = add_dither(fp32_copy, seed, name, first_row)
    return weight.to(dtype)
