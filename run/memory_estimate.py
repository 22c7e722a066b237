"""The bytes that one rank holds during a step. bench/memory.py checks these sums against torch's memory tracker."""

import math
from dataclasses import dataclass

import torch
from torch import nn

import shard
from configurator import Training
from inference.engine import MAX_NUM_SEQS, get_sampling_params
from inference.inference_model import should_cache_inference_model
from inference.model_runner import pad_to_bucket
from model import Transformer
from ops.delta_plan import MAX_COST_RATIO
from ops.delta_rule import DeltaNetShape
from ops.hardware import Hardware
from ops.logprobs import get_logits_per_chunk
from packing import MAX_UNSHARED_TOKEN_RATIO

FP32 = torch.float32.itemsize
TRAINED_PARAMETER_BYTES = 4 * FP32  # the master weight, its gradient, and AdamW's two moments
DELTA_RULE_TENSOR_COUNT = 16  # in its backward pass, each of the size of v in fp32


@dataclass
class MemoryEstimate:
    """In bytes."""

    num_layers: int
    persistent_bytes: float  # weights, gradients and optimizer state
    reference_bytes: float  # the reference model's part of that
    workspace_bytes: float  # all-gathered weights, a chunk of logits, and the head's gradient
    logits_bytes: float  # that chunk's part of it
    reduce_scatter_peak_bytes: float  # while the last gradients are reduced, when no activations are left
    activation_bytes_per_token: float  # saved by one layer
    checkpointed_bytes_per_token: float  # saved by one layer under activation checkpointing
    transient_bytes_per_token: float  # of the layer or head that is running
    bytes_per_key_copy: float  # in FlashAttention's backward pass

    def get_bytes_per_token(self, checkpointed_layers: int) -> float:
        full_layers = max(self.num_layers - checkpointed_layers, 1)  # one layer is being recomputed
        return (
            full_layers * self.activation_bytes_per_token
            + checkpointed_layers * self.checkpointed_bytes_per_token
            + self.transient_bytes_per_token
        )

    def get_key_copy_bytes(self, token_budget: int) -> float:
        """In the worst micro-batch that packing allows."""
        return MAX_UNSHARED_TOKEN_RATIO * token_budget * self.bytes_per_key_copy

    def get_fixed_bytes(self, token_budget: int) -> float:
        """Beside the activations. The key copies reuse the memory of the logits, which are freed by then."""
        return self.workspace_bytes + max(self.get_key_copy_bytes(token_budget) - self.logits_bytes, 0)

    def get_peak_bytes(self, tokens: int, checkpointed_layers: int, token_budget: int) -> float:
        activations = tokens * self.get_bytes_per_token(checkpointed_layers)
        backward_peak = self.get_fixed_bytes(token_budget) + activations
        return self.persistent_bytes + max(backward_peak, self.reduce_scatter_peak_bytes)

    def get_max_tokens(self, usable_bytes: float, checkpointed_layers: int, token_budget: int) -> float:
        """Of a micro-batch. It may exceed the token budget, since a row is never split."""
        free_bytes = usable_bytes - self.persistent_bytes - self.get_fixed_bytes(token_budget)
        return free_bytes / self.get_bytes_per_token(checkpointed_layers)

    def get_max_token_budget(self, usable_bytes: float, checkpointed_layers: int) -> float:
        free_bytes = usable_bytes - self.persistent_bytes - self.workspace_bytes
        return free_bytes / (self.get_bytes_per_token(checkpointed_layers) + self.get_key_copy_bytes(1))


def estimate_memory(cfg: Training, model: Transformer, hardware: Hardware) -> MemoryEstimate:
    """`model` is on the meta device."""
    arch = model.arch
    itemsize = model.dtype.itemsize
    q_size = arch.num_heads * arch.head_dim
    kv_size = arch.num_kv_heads * arch.head_dim

    activation_bytes = estimate_attention_bytes(model)
    transient_bytes = (3 * FP32 + 2 * itemsize) * arch.hidden_size + 2 * itemsize * arch.intermediate_size

    if arch.deltanet:
        saved_bytes, recomputed_bytes = estimate_deltanet_bytes(arch.deltanet, itemsize)
        activation_bytes = max(activation_bytes, saved_bytes)  # most layers are of the larger kind
        transient_bytes += recomputed_bytes
    norm_count = 2 * (arch.norm_before + arch.norm_after)
    activation_bytes += FP32 * norm_count * arch.hidden_size
    activation_bytes += itemsize * (2 * arch.hidden_size + 3 * arch.intermediate_size)  # the inputs of matmuls

    bytes_per_key_copy = 0
    if hardware.is_gpu and model.dtype == torch.bfloat16:
        # The copies of k and v, their gradients, and those gradients once more for every query head.
        bytes_per_key_copy = itemsize * (4 * kv_size + 2 * q_size)
        transient_bytes = max(transient_bytes, 2 * bytes_per_key_copy)  # a pair may exceed the token budget

    persistent_bytes, reference_bytes = estimate_persistent_bytes(cfg, model, hardware)
    logits_bytes = 0 if arch.scalar_head else (itemsize + 2 * FP32) * get_logits_per_chunk(hardware)
    workspace_bytes, reduce_scatter_peak_bytes = estimate_workspace_bytes(cfg, model, hardware)
    return MemoryEstimate(
        num_layers=arch.num_layers,
        persistent_bytes=persistent_bytes,
        reference_bytes=reference_bytes,
        workspace_bytes=workspace_bytes + logits_bytes,
        logits_bytes=logits_bytes,
        reduce_scatter_peak_bytes=reduce_scatter_peak_bytes,
        activation_bytes_per_token=activation_bytes,
        checkpointed_bytes_per_token=FP32 * arch.hidden_size,
        transient_bytes_per_token=transient_bytes,
        bytes_per_key_copy=bytes_per_key_copy,
    )


def estimate_attention_bytes(model: Transformer) -> int:
    """What attention saves for backward, per token."""
    arch = model.arch
    q_size = arch.num_heads * arch.head_dim
    kv_size = arch.num_kv_heads * arch.head_dim
    saved_bytes = model.dtype.itemsize * 2 * (q_size + kv_size)
    if arch.qk_norm:
        saved_bytes += FP32 * (q_size + kv_size)
    if arch.output_gate:
        saved_bytes += model.dtype.itemsize * 2 * q_size
    return saved_bytes


def estimate_deltanet_bytes(shape: DeltaNetShape, itemsize: int) -> tuple[int, int]:
    """Per token: what Gated DeltaNet saves for backward, and the peak while one layer's recurrence is recomputed."""
    key_size = shape.value_heads * shape.key_dim
    value_size = shape.value_heads * shape.value_dim
    saved_elements = 2 * shape.channels + 3 * value_size
    if shape.value_heads > shape.key_heads:  # q and k are repeated
        saved_elements += 2 * key_size
    recomputed_bytes = MAX_COST_RATIO * DELTA_RULE_TENSOR_COUNT * FP32 * max(key_size, value_size)
    return itemsize * saved_elements + FP32 * value_size, recomputed_bytes


def estimate_persistent_bytes(cfg: Training, model: Transformer, hardware: Hardware) -> tuple[float, float]:
    """The total, and the reference model's part of it."""
    shard_count = count_shards(cfg, hardware)
    trained_count = count_trained_parameters(model)
    model_bytes = model.dtype.itemsize * shard.count_parameters(model)
    frozen_bytes = model_bytes - model.dtype.itemsize * trained_count
    reference_bytes = model_bytes if needs_reference_copy(cfg, model) else 0

    total = reference_bytes / shard_count
    if not cfg.cpu_offload:
        total += (frozen_bytes + TRAINED_PARAMETER_BYTES * trained_count) / shard_count
    if uses_fsdp(cfg, hardware) and not shard.should_reshard_after_forward(model, cfg, hardware):
        # The weights stay all-gathered, and the gradients accumulate unsharded until the last micro-batch.
        total += model_bytes + reference_bytes + FP32 * trained_count * (1 - 1 / shard_count)
    if should_cache_inference_model(cfg, model, hardware):
        total += model_bytes + estimate_graph_pool_bytes(cfg, model, hardware)
    return total, reference_bytes / shard_count


def estimate_graph_pool_bytes(cfg: Training, model: Transformer, hardware: Hardware) -> float:
    """The CUDA graphs of decoding keep their memory during training. Most of it is logits and the sampler's buffers."""
    num_samples, _ = cfg.get_rollout_shape() or (0, 0)
    sequence_count = math.ceil(cfg.batch_size * num_samples / hardware.world_size)
    batch_size = min(pad_to_bucket(sequence_count, buckets_per_doubling=1), MAX_NUM_SEQS["cuda"])
    sorts_vocabulary = get_sampling_params(cfg).top_p < 1
    return batch_size * model.arch.vocab_size * (40 if sorts_vocabulary else 16)


def estimate_workspace_bytes(cfg: Training, model: Transformer, hardware: Hardware) -> tuple[float, float]:
    """What is allocated beside the activations and the logits, and the peak at the end of backward."""
    arch = model.arch
    itemsize = model.dtype.itemsize
    shard_count = count_shards(cfg, hardware)
    trained_count = count_trained_parameters(model)
    layer_count = max(shard.count_parameters(layer) for layer in model.layers)
    trained_layer_count = max(count_trained_parameters(layer) for layer in model.layers)
    root_count = shard.count_parameters(model) - shard.count_parameters(model.layers)
    trained_root_count = trained_count - count_trained_parameters(model.layers)
    head_gradient_count = count_trained_parameters(model.embed_tokens)

    if not uses_fsdp(cfg, hardware):
        gradient_copies = 3 if arch.tie_word_embeddings else 1  # the head's, the embedding's, and their sum
        return FP32 * head_gradient_count, gradient_copies * FP32 * head_gradient_count

    workspace: float = itemsize * head_gradient_count
    reduce_scatter_peak = FP32 * trained_root_count * (1 + 1 / shard_count)  # its input and its output
    if shard.should_reshard_after_forward(model, cfg, hardware):
        model_count = 2 if needs_reference_copy(cfg, model) else 1
        workspace += itemsize * (model_count * root_count + 2 * layer_count)  # one layer runs, and one is prefetched
        workspace += 2 * FP32 * trained_layer_count
        reduce_scatter_peak += itemsize * (root_count + trained_root_count) + FP32 * trained_layer_count
    else:
        reduce_scatter_peak += FP32 * trained_count / shard_count
    return workspace, reduce_scatter_peak


def needs_reference_copy(cfg: Training, model: Transformer) -> bool:
    if model.has_custom_parameters():  # they train under LoRA too, so disabling the adapters is not enough
        cfg = cfg.replace(lora_rank=0)
    return cfg.needs_reference_copy()


def count_shards(cfg: Training, hardware: Hardware) -> int:
    return hardware.local_world_size if cfg.hybrid_shard else hardware.world_size


def uses_fsdp(cfg: Training, hardware: Hardware) -> bool:
    return count_shards(cfg, hardware) > 1 or cfg.cpu_offload


def count_trained_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)
