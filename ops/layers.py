"""A block's small operations, in the forms that are fastest or save the least for backward.

Under torch.compile each takes its plain form, which Inductor fuses. The autograd functions serve eager execution.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy without synchronizing, so that the host prepares the next micro-batch while the GPU runs this one."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor


def linear(x: Tensor, weight: Tensor, addend: Tensor | None = None) -> Tensor:
    """x [T, in] @ weight.T + addend, rounded once to x's dtype.

    `addend` is a bias [out], or an adapter's output [T, out], which may be overwritten.
    """
    if weight.dtype != x.dtype and not torch.compiler.is_compiling():
        return CastLinearFunction.apply(x, weight, addend)
    if weight.dtype == x.dtype and addend is not None and addend.ndim == 2:
        return addend.addmm_(x, weight.T)
    return F.linear(x, weight.to(x.dtype), addend)


class CastLinearFunction(torch.autograd.Function):
    """Casts the master weight again in backward. Saving the cast copies would take half the model's size."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, addend: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return F.linear(x, weight.to(x.dtype), addend)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        grad_x = grad_output @ weight.to(x.dtype)
        grad_weight = grad_output.T @ x
        grad_addend = grad_output if ctx.needs_input_grad[2] else None  # autograd sums it to a bias's shape
        return grad_x, grad_weight, grad_addend


def rms_norm(x: Tensor, scale: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    """x / rms(x) * scale over the last axis. The inputs are fp32, and the result has `dtype`."""
    if torch.compiler.is_compiling() or x.is_cuda:  # F.rms_norm is a single kernel on CUDA
        return F.rms_norm(x, scale.shape, scale, eps).to(dtype)
    if torch.is_grad_enabled():
        return RMSNormFunction.apply(x, scale, eps, dtype)
    output, _ = compute_rms_norm(x, scale, eps, dtype)
    return output


def compute_rms_norm(x: Tensor, scale: Tensor, eps: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The normalized x, and 1 / rms(x)."""
    mean_square = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1])
    inverse_rms = mean_square.add_(eps).rsqrt_()
    return (x * inverse_rms).mul_(scale).to(dtype), inverse_rms


class RMSNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        output, inverse_rms = compute_rms_norm(x, scale, eps, dtype)
        ctx.save_for_backward(x, scale, inverse_rms)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, None, None]:
        x, scale, inverse_rms = ctx.saved_tensors
        scaled_grad = grad_output * inverse_rms
        grad_scale_per_token = scaled_grad * x
        # The output does not depend on x's norm, so the gradient's component along x is removed.
        projection = (grad_scale_per_token @ scale)[..., None] * inverse_rms.square() / x.shape[-1]
        grad_x = scaled_grad.mul_(scale).addcmul_(x, -projection)
        return grad_x, grad_scale_per_token.flatten(0, -2).sum(0), None, None


def gated_activation(gate: Tensor, up: Tensor, use_gelu: bool) -> Tensor:
    """SwiGLU, or Gemma's GeGLU."""
    if torch.compiler.is_compiling():
        return apply_activation(gate, use_gelu) * up
    if not torch.is_grad_enabled():
        return apply_activation(gate, use_gelu).mul_(up)
    return GatedActivationFunction.apply(gate, up, use_gelu)


def apply_activation(gate: Tensor, use_gelu: bool) -> Tensor:
    if use_gelu:
        return F.gelu(gate, approximate="tanh")
    return F.silu(gate)


class GatedActivationFunction(torch.autograd.Function):
    """Recomputes the activation in backward instead of saving it."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, use_gelu: bool) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.use_gelu = use_gelu
        return apply_activation(gate, use_gelu).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, None]:
        gate, up = ctx.saved_tensors
        if ctx.use_gelu:
            grad_gate = torch.ops.aten.gelu_backward(grad_output * up, gate, approximate="tanh")
        else:
            grad_gate = torch.ops.aten.silu_backward(grad_output * up, gate)
        grad_up = apply_activation(gate, ctx.use_gelu).mul_(grad_output)
        return grad_gate, grad_up, None


def apply_rotary_emb(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate each pair (x[i], x[i + rotary_dim / 2]) of x [T, heads, head_dim].

    cos and sin are [T, 1, rotary_dim], and the first half of sin is negated.
    """
    rotary_dim = cos.shape[-1]
    if rotary_dim < x.shape[-1]:  # partial RoPE
        rotated = apply_rotary_emb(x[..., :rotary_dim], cos, sin)
        return torch.cat([rotated, x[..., rotary_dim:]], -1)
    x_fp32 = x.float()
    swapped_halves = x_fp32.roll(rotary_dim // 2, -1)
    return (x_fp32 * cos).addcmul_(swapped_halves, sin).to(x.dtype)
