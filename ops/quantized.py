"""Frozen weights in 4 bits, as in QLoRA: bitsandbytes' NF4, with an fp32 scale for each block of a row.

Codes and scales are both stored as uint8, with one row per row of the weight, so that FSDP shards them like any other
parameter. FSDP casts floating-point parameters and copies them through float on CUDA, which would change the bytes.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from errors import UserError

WEIGHTS_PER_SCALE = 64
WEIGHTS_PER_BYTE = 2


def load_bitsandbytes_ops() -> Any:
    try:
        import bitsandbytes  # noqa: F401
    except ImportError:
        raise UserError("quantize=True requires bitsandbytes. Run `pip install bitsandbytes`.") from None
    return torch.ops.bitsandbytes


def allocate_quantized(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Uninitialized codes and scales for a weight [out, in]."""
    out_features, in_features = weight.shape
    if in_features % WEIGHTS_PER_SCALE:
        raise UserError(
            f"quantize=True requires layer widths that are multiples of {WEIGHTS_PER_SCALE}, "
            f"and this model has a width of {in_features}."
        )
    scale_bytes = in_features // WEIGHTS_PER_SCALE * torch.float32.itemsize
    codes = weight.new_empty(out_features, in_features // WEIGHTS_PER_BYTE, dtype=torch.uint8)
    scales = weight.new_empty(out_features, scale_bytes, dtype=torch.uint8)
    return codes, scales


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """The codes and scales of any number of rows of a weight in the compute dtype."""
    row_count = len(weight)
    if row_count == 0:  # an empty FSDP shard
        return allocate_quantized(weight)
    codes, scales = load_bitsandbytes_ops().quantize_4bit(weight.contiguous(), WEIGHTS_PER_SCALE, "nf4", torch.uint8)
    return codes.view(row_count, -1), scales.view(row_count, -1).view(torch.uint8)


def dequantize(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    shape = (len(codes), codes.shape[1] * WEIGHTS_PER_BYTE)
    flat_scales = scales.view(torch.float32).view(-1)
    return torch.ops.bitsandbytes.dequantize_4bit(
        codes.view(-1, 1), flat_scales, WEIGHTS_PER_SCALE, "nf4", shape, dtype
    )


class QuantizedLinearFunction(torch.autograd.Function):
    """Dequantizes the weight again in backward, so that only one dequantized weight exists at a time."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, codes: Tensor, scales: Tensor, addend: Tensor | None) -> Tensor:
        ctx.save_for_backward(codes, scales)
        return F.linear(x, dequantize(codes, scales, x.dtype), addend)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        codes, scales = ctx.saved_tensors
        grad_x = None
        if ctx.needs_input_grad[0]:
            grad_x = grad_output @ dequantize(codes, scales, grad_output.dtype)
        grad_addend = grad_output if ctx.needs_input_grad[3] else None
        return grad_x, None, None, grad_addend
