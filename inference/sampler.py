"""Logits to tokens, by inverting the cumulative distribution at a given uniform number."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

CPU_ROWS_PER_CHUNK = 16  # of fp32 logits, which then stay in the CPU's cache
MAX_BUCKET_SIZE = 256


class SamplingParams(NamedTuple):
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0


def sample_tokens(logits: Tensor, uniforms: Tensor, params: SamplingParams) -> tuple[Tensor, Tensor]:
    """logits [B, vocab] and uniforms [B, 1] in (0, 1] -> token ids [B] and their log-probs [B].

    The log-probs are at the temperature (1 if greedy), before top-k and top-p. They are NaN if a row is not finite.
    """
    if logits.is_cpu and len(logits) > CPU_ROWS_PER_CHUNK:
        chunks = zip(logits.split(CPU_ROWS_PER_CHUNK), uniforms.split(CPU_ROWS_PER_CHUNK), strict=True)
        token_ids, logps = zip(*(sample_tokens(*chunk, params) for chunk in chunks), strict=True)
        return torch.cat(token_ids), torch.cat(logps)

    if params.temperature in (0, 1):
        probabilities = torch.softmax(logits, -1, dtype=torch.float32)
    else:
        probabilities = torch.softmax(logits.float() / params.temperature, -1)

    if params.temperature == 0:
        tokens = logits.max(-1, keepdim=True).indices
    elif params.top_k or params.top_p < 1:
        tokens = sample_truncated(probabilities, uniforms, params)
    else:
        tokens = sample_untruncated(probabilities, uniforms)
    return tokens[:, 0], probabilities.gather(1, tokens)[:, 0].log()


def sample_truncated(probabilities: Tensor, uniforms: Tensor, params: SamplingParams) -> Tensor:
    """[B, 1]. Top-p applies to the renormalized top-k, and keeps the token that reaches top_p."""
    vocab_size = probabilities.shape[1]
    sorted_probabilities, sorted_tokens = probabilities.topk(min(params.top_k or vocab_size, vocab_size))
    cumulative = sorted_probabilities.cumsum_(-1)
    last_kept = search_cumulative(cumulative, params.top_p * cumulative[:, -1:])
    kept_mass = cumulative.gather(1, last_kept)
    return sorted_tokens.gather(1, search_cumulative(cumulative, uniforms * kept_mass))


def sample_untruncated(probabilities: Tensor, uniforms: Tensor) -> Tensor:
    """[B, 1]. A cumulative sum over the vocabulary is slow, so this picks a bucket of tokens first, then a token."""
    batch_size, vocab_size = probabilities.shape
    bucket_size = math.gcd(vocab_size, MAX_BUCKET_SIZE)
    buckets = probabilities.view(batch_size, -1, bucket_size)
    cumulative = buckets.sum(-1).cumsum_(-1)
    threshold = uniforms * cumulative[:, -1:]
    bucket = search_cumulative(cumulative, threshold)

    cumulative_in_bucket = buckets.gather(1, bucket[..., None].expand(-1, 1, bucket_size))[:, 0].cumsum(-1)
    mass_above_threshold = cumulative.gather(1, bucket) - threshold
    # The clamp keeps rounding from selecting a leading token of probability 0.
    threshold_in_bucket = (cumulative_in_bucket[:, -1:] - mass_above_threshold).clamp(min=1e-30)
    return bucket * bucket_size + search_cumulative(cumulative_in_bucket, threshold_in_bucket)


def search_cumulative(cumulative: Tensor, threshold: Tensor) -> Tensor:
    """[B, 1]: the first index at which each row reaches its threshold."""
    return torch.searchsorted(cumulative, threshold).clamp_(max=cumulative.shape[1] - 1)
