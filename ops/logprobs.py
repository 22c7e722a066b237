"""Log-probs and entropies from the output head, one chunk of the vocabulary at a time."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ops.compile import maybe_compile
from ops.hardware import Hardware, get_hardware

# Enough to saturate a GPU, and few enough to stay in a CPU's cache.
MAX_LOGITS_PER_CHUNK = {"cuda": 2**28, "cpu": 2**20}
MEMORY_BYTES_PER_LOGIT = 256  # a small GPU gets proportionally smaller chunks
CHUNK_ALIGNMENT = 256
MIN_CHUNK_ROWS = 256  # with fewer, the chunk of the weight and its gradient would be far larger than the logits


def get_logits_per_chunk(hardware: Hardware) -> int:
    return min(MAX_LOGITS_PER_CHUNK[hardware.device_type], hardware.memory_bytes // MEMORY_BYTES_PER_LOGIT)


class LogitsChunk(NamedTuple):
    vocab_slice: slice
    weight: Tensor  # [C, hidden_size], in the compute dtype
    logits: Tensor  # [N, C]
    has_label: Tensor  # [N, 1] whether the row's label is in this chunk
    label_column: Tensor  # [N, 1] its column if so, and otherwise any valid column


def iter_logits_chunks(hidden: Tensor, weight: Tensor, labels: Tensor) -> Iterator[LogitsChunk]:
    max_width = get_logits_per_chunk(get_hardware()) // max(len(hidden), MIN_CHUNK_ROWS)
    width = max(max_width // CHUNK_ALIGNMENT, 1) * CHUNK_ALIGNMENT
    for start in range(0, len(weight), width):
        vocab_slice = slice(start, start + width)
        chunk_weight = weight[vocab_slice].to(hidden.dtype)
        label_offset = labels[:, None] - start
        label_column = label_offset.clamp(0, len(chunk_weight) - 1)
        has_label = label_column == label_offset
        yield LogitsChunk(vocab_slice, chunk_weight, hidden @ chunk_weight.T, has_label, label_column)


def compute_lse(logits: Tensor) -> Tensor:
    """Log-sum-exp, [N, 1] in fp32. torch.logsumexp makes several passes over the logits, and log_softmax one."""
    return logits[:, :1] - torch.log_softmax(logits.float(), 1)[:, :1]


def compute_lse_and_mean(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Also the mean logit under the softmax of this chunk alone."""
    logits = logits.float()
    return compute_lse(logits), logits.softmax(1).mul_(logits).sum(1, keepdim=True)


def compute_probabilities(logits: Tensor, lse: Tensor) -> Tensor:
    return (logits - lse).exp_().to(logits.dtype)


class ChunkedLogprobs(torch.autograd.Function):
    """log_softmax(hidden @ weight.T)[labels] for hidden [N, hidden_size], with no [N, vocab] tensor in either pass.

    The second output is each row's entropy, which is valid only if `with_entropy`. The chunks run over the vocabulary
    and not over tokens, so that each row of the weight's gradient is written once.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, with_entropy: bool, use_compile: bool
    ) -> tuple[Tensor, Tensor]:
        label_logit = hidden.new_zeros(len(hidden), 1, dtype=torch.float32)
        mean_logit = torch.zeros_like(label_logit)
        lse = torch.full_like(label_logit, -torch.inf)
        for chunk in iter_logits_chunks(hidden, weight, labels):
            label_logit = torch.where(chunk.has_label, chunk.logits.gather(1, chunk.label_column), label_logit)
            if with_entropy:
                chunk_lse, chunk_mean = maybe_compile(compute_lse_and_mean, use_compile)(chunk.logits)
                chunk_probability = (chunk_lse - lse).sigmoid()  # among the chunks so far
                mean_logit = mean_logit.lerp(chunk_mean, chunk_probability)
            else:
                chunk_lse = maybe_compile(compute_lse, use_compile)(chunk.logits)
            lse = torch.logaddexp(lse, chunk_lse)
        ctx.save_for_backward(hidden, weight, labels, label_logit, lse, mean_logit)
        ctx.use_compile = use_compile
        ctx.set_materialize_grads(False)
        return label_logit[:, 0] - lse[:, 0], lse[:, 0] - mean_logit[:, 0]

    @staticmethod
    def backward(ctx: Any, grad_logps: Tensor | None, grad_entropy: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override, unused-ignore]
        hidden, weight, labels, label_logit, lse, mean_logit = ctx.saved_tensors
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        grad_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        grad_nll = torch.zeros_like(lse) if grad_logps is None else -grad_logps[:, None]
        # With no entropy in the loss, a row of logits has a single factor, which is cheaper to apply to `hidden`.
        row_factor = grad_nll if grad_entropy is None else 1.0
        scaled_hidden = (hidden * row_factor).to(hidden.dtype)
        label_probability_minus_1 = torch.expm1(label_logit - lse).to(hidden.dtype)

        for chunk in iter_logits_chunks(hidden, weight, labels):
            probabilities = maybe_compile(compute_probabilities, ctx.use_compile)(chunk.logits, lse)
            if grad_entropy is None:
                grad_logits = subtract_one_hot(probabilities, chunk, label_probability_minus_1)
            else:
                entropy_term = probabilities * (mean_logit - chunk.logits) * grad_entropy[:, None]
                nll_term = subtract_one_hot(probabilities, chunk, label_probability_minus_1) * grad_nll
                grad_logits = (nll_term + entropy_term).to(hidden.dtype)
            grad_hidden += grad_logits @ chunk.weight
            if grad_weight is not None:
                grad_weight[chunk.vocab_slice] = grad_logits.T @ scaled_hidden
        return (grad_hidden * row_factor).to(hidden.dtype), grad_weight, None, None, None


def subtract_one_hot(probabilities: Tensor, chunk: LogitsChunk, label_probability_minus_1: Tensor) -> Tensor:
    """In place. The difference comes from fp32, because near a probability of 1 bf16 would round it to zero."""
    unchanged = probabilities.gather(1, chunk.label_column)
    values = torch.where(chunk.has_label, label_probability_minus_1, unchanged)
    return probabilities.scatter_(1, chunk.label_column, values)
