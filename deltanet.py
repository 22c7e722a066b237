"""Gated DeltaNet: the linear attention that replaces softmax attention in three of every four layers of Qwen3.5.

It keeps a state of fixed size instead of keys and values. ops/delta_rule.py has the recurrence.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from linear import Linear, make_meta_parameter
from ops.delta_rule import DeltaNetShape, DeltaRuleFn
from ops.layers import gated_activation, rms_norm
from rope import CosSin


class GatedDeltaNet(nn.Module):
    def __init__(self, hidden_size: int, shape: DeltaNetShape, norm_eps: float, fused: bool) -> None:
        super().__init__()
        value_size = shape.value_heads * shape.value_dim
        self.fused = fused
        self.in_proj_sizes = (shape.channels, value_size, shape.value_heads, shape.value_heads)
        if fused:
            self.in_proj = Linear(hidden_size, sum(self.in_proj_sizes))
        else:
            self.in_proj_qkv = Linear(hidden_size, shape.channels)
            self.in_proj_z = Linear(hidden_size, value_size)  # the output gate
            self.in_proj_b = Linear(hidden_size, shape.value_heads)  # the strength of each token's update
            self.in_proj_a = Linear(hidden_size, shape.value_heads)  # the decay
        self.conv1d = ConvWeight(shape.channels, shape.kernel_size)
        self.A_log = nn.Parameter(torch.empty(shape.value_heads).uniform_(0.01, 16).log())
        self.dt_bias = nn.Parameter(torch.ones(shape.value_heads))
        self.norm = GatedRMSNorm(shape.value_dim, norm_eps)
        self.out_proj = Linear(value_size, hidden_size)

    def forward(self, x: Tensor, rope: CosSin | None, delta_rule_fn: DeltaRuleFn) -> Tensor:
        """[T, hidden_size] -> [T, hidden_size]. `rope` is unused: the convolution and the decay encode the order."""
        if self.fused:
            qkv, z, b, a = self.in_proj(x).split(self.in_proj_sizes, -1)
        else:
            qkv = self.in_proj_qkv(x)
            z = self.in_proj_z(x)
            b = self.in_proj_b(x)
            a = self.in_proj_a(x)

        # Rounded like every other weight, so that a copy stored in the compute dtype gives the same result.
        decay_rate = self.A_log.to(x.dtype).float().exp()
        dt_bias = self.dt_bias.to(x.dtype).float()
        log_decay = -decay_rate * F.softplus(a.float() + dt_bias)
        beta = b.float().sigmoid()

        output = delta_rule_fn(qkv, self.conv1d.weight.to(x.dtype), log_decay, beta)
        return self.out_proj(self.norm(output, z.view_as(output)).flatten(1))


class ConvWeight(nn.Module):
    """Only the weight of a depthwise convolution. The DeltaRuleFn applies it, since it knows each token's ancestors."""

    def __init__(self, channels: int, kernel_size: int) -> None:
        super().__init__()
        self.weight = make_meta_parameter(channels, 1, kernel_size)


class GatedRMSNorm(nn.Module):
    """Unlike the model's other norms, it scales by `weight`, not by 1 + weight."""

    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.eps = eps

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        normalized = rms_norm(x.float(), self.weight.to(x.dtype).float(), self.eps, x.dtype)
        return gated_activation(gate, normalized, use_gelu=False)
