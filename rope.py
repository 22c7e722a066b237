"""Rotary position embeddings: the frequencies of each scaling method. `rope` is transformers' rope_parameters."""

import math
from typing import Any

import torch
from torch import Tensor

CosSin = tuple[Tensor, Tensor]  # each [T, 1, rotary_dim]


def compute_inv_freq(rope: dict[str, Any], head_dim: int) -> Tensor:
    """[2, rotary_dim / 2] in fp32: for short and for long sequences, which differ only under LongRoPE."""
    rotary_dim = int(head_dim * rope.get("partial_rotary_factor", 1))
    exponents = torch.arange(0, rotary_dim, 2, dtype=torch.float32) / rotary_dim
    inv_freq = 1.0 / rope["rope_theta"] ** exponents
    match rope["rope_type"]:
        case "longrope":
            return inv_freq / torch.tensor([rope["short_factor"], rope["long_factor"]])
        case "linear":
            inv_freq = inv_freq / rope["factor"]
        case "llama3":
            inv_freq = apply_llama3_scaling(inv_freq, rope)
        case "yarn":
            inv_freq = apply_yarn_scaling(inv_freq, rope)
    return inv_freq.repeat(2, 1)


def apply_llama3_scaling(inv_freq: Tensor, rope: dict[str, Any]) -> Tensor:
    """Divide the low frequencies by `factor`, keep the high ones, and interpolate in between."""
    rotations = rope["original_max_position_embeddings"] * inv_freq / (2 * math.pi)
    ramp = (rotations - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])
    unscaled_weight = ramp.clamp(0, 1)
    return (1 - unscaled_weight) * inv_freq / rope["factor"] + unscaled_weight * inv_freq


def apply_yarn_scaling(inv_freq: Tensor, rope: dict[str, Any]) -> Tensor:
    """As Llama 3's, but interpolated by index, between the frequencies that make beta_fast and beta_slow rotations."""
    rotary_dim = 2 * len(inv_freq)

    def find_index(rotations: float) -> float:
        wavelength = rope["original_max_position_embeddings"] / (2 * math.pi * rotations)
        return math.log(wavelength) / math.log(rope["rope_theta"]) * rotary_dim / 2

    low = find_index(rope.get("beta_fast") or 32)
    high = find_index(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, rotary_dim - 1)
    ramp = (torch.arange(len(inv_freq)) - low) / (high - low or 1e-3)
    scaled_weight = ramp.clamp(0, 1)
    return scaled_weight * inv_freq / rope["factor"] + (1 - scaled_weight) * inv_freq


def compute_rope_cos_sin(rope: dict[str, Any], inv_freq: Tensor, positions: Tensor) -> CosSin:
    """From each token's frequencies [T, rotary_dim / 2], in the layout that ops.layers.apply_rotary_emb takes."""
    angles = positions[:, None, None] * inv_freq[:, None]
    attention_factor = rope.get("attention_factor", 1.0)
    cos = angles.cos() * attention_factor
    sin = angles.sin() * attention_factor
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
