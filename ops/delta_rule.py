"""Gated DeltaNet's causal convolution and recurrence, in plain torch: on a prefix tree, and one token at a time.

Each head has a state S [key_dim, value_dim], in fp32. At each token:

    S = exp(log_decay) * S
    S = S + beta * outer(k, v - k @ S)
    output = q @ S
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ops.delta_plan import ChunkPlan, plan_chunks

# qkv [T, channels] before the convolution, the convolution's weight [channels, 1, kernel_size], and log_decay and beta
# [T, value_heads] in fp32 -> [T, value_heads, value_dim]
DeltaRuleFn = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

L2_NORM_EPS = 1e-6
MIN_LOG_DECAY = -40.0  # a smaller decay becomes 0, because denormal numbers are slow on a CPU


class DeltaNetShape(NamedTuple):
    key_heads: int
    value_heads: int  # a multiple of key_heads
    key_dim: int
    value_dim: int
    kernel_size: int

    @property
    def channels(self) -> int:
        """Of q, k and v together."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


class RecurrentState(NamedTuple):
    """All that a layer keeps of S sequences."""

    conv_inputs: Tensor  # [S, kernel_size - 1, channels] the last tokens' qkv, in the compute dtype
    matrices: Tensor  # [S, value_heads, key_dim, value_dim] in fp32


def allocate_states(shape: DeltaNetShape, count: int, dtype: torch.dtype, device: torch.device) -> RecurrentState:
    """Uninitialized."""
    return RecurrentState(
        torch.empty(count, shape.kernel_size - 1, shape.channels, dtype=dtype, device=device),
        torch.empty(count, shape.value_heads, shape.key_dim, shape.value_dim, dtype=torch.float32, device=device),
    )


def make_tree_delta_rule(
    parents: np.ndarray, shape: DeltaNetShape, dtype: torch.dtype, device: torch.device
) -> DeltaRuleFn:
    """For a tree whose roots, with the parent -1, start from a zero state. One function serves every layer."""
    plan = plan_chunks(parents, np.arange(0), shape.kernel_size, device)
    zero_state = RecurrentState(*(tensor.zero_() for tensor in allocate_states(shape, 1, dtype, device)))

    def apply(qkv: Tensor, conv_weight: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        output, _ = apply_delta_rule(qkv, conv_weight, log_decay, beta, shape, plan, zero_state)
        return output

    return apply


def apply_delta_rule(
    qkv: Tensor,
    conv_weight: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    shape: DeltaNetShape,
    plan: ChunkPlan,
    initial_states: RecurrentState,
) -> tuple[Tensor, RecurrentState]:
    """The output of a DeltaRuleFn, and the states after the plan's final tokens."""
    conv_inputs = torch.cat([qkv, initial_states.conv_inputs.flatten(0, 1)])
    convolved = TreeConvolution.apply(conv_inputs, get_taps(conv_weight), plan.conv_indices)
    q, k, v = split_heads(convolved, shape)

    head_inputs = (q, k, v, log_decay[..., None], beta[..., None], initial_states.matrices)
    heads_per_group = max(shape.value_heads // plan.head_group_count, 1)
    outputs = []
    final_matrices = []
    for group in zip(*(tensor.split(heads_per_group, 1) for tensor in head_inputs), strict=True):
        output, matrices = recompute_in_backward(scan_chunks, *group, plan)
        outputs.append(output)
        final_matrices.append(matrices)
    final_conv_inputs = conv_inputs[plan.conv_indices[1:, plan.final_tokens].T]
    return torch.cat(outputs, 1), RecurrentState(final_conv_inputs, torch.cat(final_matrices, 1))


def recompute_in_backward(function: Callable[..., Any], *args: Any) -> Any:
    """Otherwise the intermediate results would take several times the memory of the rest of the layer."""
    if not torch.is_grad_enabled():
        return function(*args)
    return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=False)


class TreeConvolution(torch.autograd.Function):
    """The depthwise convolution of each token with its ancestors, then SiLU. It saves only its arguments."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, taps: Tensor, conv_indices: Tensor) -> Tensor:
        """inputs [n, channels], taps [K, channels] in fp32, and conv_indices [K, T] -> [T, channels]"""
        ctx.save_for_backward(inputs, taps, conv_indices)
        return F.silu(sum_taps(inputs, taps, conv_indices), inplace=True).to(inputs.dtype)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor | None, None]:
        inputs, taps, conv_indices = ctx.saved_tensors
        grad_sum = torch.ops.aten.silu_backward(grad_output.float(), sum_taps(inputs, taps, conv_indices))
        grad_inputs = torch.zeros_like(inputs, dtype=torch.float32)
        for indices, tap in zip(conv_indices, taps, strict=True):
            grad_inputs.index_add_(0, indices, grad_sum * tap)
        grad_taps = None
        if ctx.needs_input_grad[1]:
            products = (inputs.index_select(0, indices).float().mul_(grad_sum) for indices in conv_indices)
            grad_taps = torch.stack([product.sum(0) for product in products])
        return grad_inputs.to(inputs.dtype), grad_taps, None


def get_taps(conv_weight: Tensor) -> Tensor:
    """[channels, 1, K] -> [K, channels] in fp32"""
    return conv_weight[:, 0].T.float().contiguous()


def sum_taps(inputs: Tensor, taps: Tensor, conv_indices: Tensor) -> Tensor:
    total = inputs.index_select(0, conv_indices[0]).float().mul_(taps[0])
    for indices, tap in zip(conv_indices[1:], taps[1:], strict=True):
        total.addcmul_(inputs.index_select(0, indices), tap)
    return total


def split_heads(qkv: Tensor, shape: DeltaNetShape) -> tuple[Tensor, Tensor, Tensor]:
    """[T, channels] -> q, k and v, each [T, value_heads, its head size]."""
    key_size = shape.key_heads * shape.key_dim
    q, k, v = qkv.split([key_size, key_size, shape.value_heads * shape.value_dim], -1)

    def repeat_for_value_heads(x: Tensor) -> Tensor:
        heads = x.unflatten(-1, (shape.key_heads, 1, shape.key_dim))
        return heads.expand(-1, -1, shape.value_heads // shape.key_heads, -1).flatten(1, 2)

    return repeat_for_value_heads(q), repeat_for_value_heads(k), v.unflatten(-1, (shape.value_heads, shape.value_dim))


def normalize_qk(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """k gets the norm 1, and q the norm 1 / sqrt(key_dim)."""

    def compute_inverse_norm(x: Tensor) -> Tensor:
        return (torch.linalg.vecdot(x, x)[..., None] + L2_NORM_EPS).rsqrt()

    return q * (compute_inverse_norm(q) * q.shape[-1] ** -0.5), k * compute_inverse_norm(k)


def compute_decay(log_decay: Tensor) -> Tensor:
    return F.threshold(log_decay, MIN_LOG_DECAY, -math.inf).exp()


def scan_chunks(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, initial_matrices: Tensor, plan: ChunkPlan
) -> tuple[Tensor, Tensor]:
    """The recurrence in its chunked form (arXiv:2412.06464). The first five arguments are [T, heads, size].

    Returns the output [T, heads, value_dim], and the final matrices [F, heads, key_dim, value_dim].
    """
    output_dtype = v.dtype
    chunk_size = plan.chunk_size
    level_sizes = [len(parents) for parents in plan.parents_by_level]

    def split_into_chunks(x: Tensor) -> Tensor:
        """-> [chunks, heads, chunk_size, size]. Padding is 0, and with that beta and log_decay it changes no state."""
        chunks = x.new_zeros(sum(level_sizes), x.shape[1], chunk_size, x.shape[2], dtype=torch.float32)
        chunks[plan.token_chunks, :, plan.token_offsets] = x.float()
        return chunks

    q, k = normalize_qk(split_into_chunks(q), split_into_chunks(k))
    v = split_into_chunks(v)
    beta = split_into_chunks(beta)
    log_decay_from_start = split_into_chunks(log_decay).cumsum(2)
    chunk_log_decay = log_decay_from_start[:, :, -1:]

    # Within a chunk, each token's update depends on those before it. That is a triangular system.
    identity = torch.eye(chunk_size, dtype=k.dtype, device=k.device)
    causal_mask = torch.full_like(identity, -math.inf).triu(1)
    pairwise_decay = compute_decay(log_decay_from_start - log_decay_from_start.mT + causal_mask)
    inverse = torch.linalg.solve_triangular(k @ k.mT * beta, identity, upper=False, unitriangular=True)
    decay_from_start = compute_decay(log_decay_from_start)
    chunks = ChunkTerms(
        v=v,
        decayed_q=q * decay_from_start,
        decayed_k=k * decay_from_start,
        k_at_end=k * compute_decay(chunk_log_decay - log_decay_from_start),
        update_weights=inverse * pairwise_decay * beta.mT,
        scores=q @ k.mT * pairwise_decay,
        decay=compute_decay(chunk_log_decay),
    )

    levels = zip(*(term.split(level_sizes) for term in chunks), strict=True)
    has_final_tokens = len(plan.final_tokens) > 0
    matrices = initial_matrices
    outputs = []
    matrices_by_level = [matrices[:0]]
    for parents, terms in zip(plan.parents_by_level, levels, strict=True):
        output, matrices = advance_chunks(ChunkTerms(*terms), matrices.index_select(0, parents))
        outputs.append(output.transpose(1, 2))
        if has_final_tokens:
            matrices_by_level.append(matrices)
    output = torch.cat(outputs).flatten(0, 1).index_select(0, plan.token_chunks * chunk_size + plan.token_offsets)
    final_matrices = torch.cat(matrices_by_level).index_select(0, plan.token_chunks[plan.final_tokens])
    return output.to(output_dtype), final_matrices


class ChunkTerms(NamedTuple):
    """What does not depend on a chunk's initial state. Each is [chunks, heads, ...]."""

    v: Tensor
    decayed_q: Tensor  # scaled by the decay since the chunk's start
    decayed_k: Tensor
    k_at_end: Tensor  # scaled by the decay until the chunk's end
    update_weights: Tensor  # [..., chunk_size, chunk_size]: the initial state's errors -> each token's update
    scores: Tensor  # [..., chunk_size, chunk_size]
    decay: Tensor  # [..., 1, 1] over the whole chunk


def advance_chunks(chunks: ChunkTerms, matrices: Tensor) -> tuple[Tensor, Tensor]:
    """From the chunks' initial states: their outputs, and their final states."""
    updates = chunks.update_weights @ (chunks.v - chunks.decayed_k @ matrices)
    output = chunks.decayed_q @ matrices + chunks.scores @ updates
    return output, torch.addcmul(chunks.k_at_end.mT @ updates, chunks.decay, matrices)


def decode_delta_rule(
    qkv: Tensor,
    conv_weight: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    shape: DeltaNetShape,
    states: RecurrentState,
    slots: Tensor,
) -> Tensor:
    """A DeltaRuleFn for one token of each of B sequences. It updates their states, at `slots` [B], in place."""
    window = torch.cat([states.conv_inputs.index_select(0, slots), qkv[:, None]], 1)
    states.conv_inputs.index_copy_(0, slots, window[:, 1:])
    q, k, v = split_heads(F.silu((window * get_taps(conv_weight)).sum(1)).to(qkv.dtype), shape)
    q, k = normalize_qk(q.float(), k.float())

    matrices = states.matrices.index_select(0, slots)
    matrices.mul_(compute_decay(log_decay)[..., None, None])
    update = beta[..., None, None] * (v[:, :, None] - k[:, :, None] @ matrices)
    matrices.addcmul_(k[..., None], update)
    states.matrices.index_copy_(0, slots, matrices)
    return (q[:, :, None] @ matrices)[:, :, 0].to(qkv.dtype)
