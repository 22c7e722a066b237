"""The model that decoding runs: an unsharded copy of the policy in the compute dtype, laid out for small batches.

Projections of the same input are fused. LoRA adapters are not merged, which in bf16 would change the samples.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

import shard
from batch import Batch
from configurator import Config
from errors import UserError
from linear import Linear
from lora import LoRALinear, QuantizedLinear, TrainableTokenAdapter
from model import Transformer
from ops.cuda_graph import CudaGraphCache
from ops.distributed import all_reduce_any
from ops.dtensor import gather_full_tensor
from ops.hardware import Hardware, get_hardware
from ops.layers import linear
from ops.packed_linear import pack_weight, packed_linear, should_pack_weights
from ops.quantized import dequantize

FUSED_PROJECTIONS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "in_proj": ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
}
DEQUANTIZED_SIZE_RATIO = 4


@dataclass
class InferenceModel:
    transformer: Transformer
    use_triton: bool = False
    cuda_graphs: CudaGraphCache | None = None
    packed_head: Tensor | None = None

    def compute_logits(self, hidden: Tensor, weight: Tensor) -> Tensor:
        if self.packed_head is None:
            return linear(hidden, weight)
        return packed_linear(hidden, self.packed_head)


class PackedLinear(Linear):
    """A Linear for decoding on a CPU. It holds its weight only in oneDNN's layout."""

    def __init__(self, source: Linear) -> None:
        super().__init__(source.in_features, source.out_features)
        self.packed_weight = pack_weight(source.weight)
        del self.weight
        self.bias = source.bias
        self.adapter = source.adapter

    def multiply_add(self, x: Tensor, addend: Tensor | None) -> Tensor:
        return packed_linear(x, self.packed_weight, addend)


# By policy. An entry outlives a rollout, so that its CUDA graphs are captured, or its weights packed, only once.
INFERENCE_MODEL_CACHE: WeakKeyDictionary[Transformer, InferenceModel] = WeakKeyDictionary()


def should_use_triton(dtype: torch.dtype, hardware: Hardware) -> bool:
    return hardware.is_gpu and hardware.has_triton and dtype == torch.bfloat16


def should_cache_inference_model(cfg: Config, model: Transformer, hardware: Hardware) -> bool:
    """Whether an online run keeps the copy between rollouts. It does for the sake of its CUDA graphs."""
    has_rollouts = cfg.get_rollout_shape() is not None
    is_small = shard.fits_unsharded(model, model.dtype.itemsize, hardware)
    return has_rollouts and is_small and should_use_triton(model.dtype, hardware)


@contextmanager
def open_inference_model(cfg: Config, policy: Transformer) -> Iterator[InferenceModel]:
    """A copy with the policy's current weights or, if no rank has room for one, the sharded policy itself."""
    hardware = get_hardware()
    if policy in INFERENCE_MODEL_CACHE:
        inference_model = INFERENCE_MODEL_CACHE[policy]
        if policy.get_trainable_parameters():
            sync_weights(inference_model.transformer, policy)
        yield inference_model
    elif shard.is_sharded(policy) and not shard.fits_unsharded(policy, policy.dtype.itemsize, hardware):
        with keep_ranks_in_lockstep(policy):
            use_triton = policy.device.type == "cuda" and should_use_triton(policy.dtype, hardware)
            yield InferenceModel(policy, use_triton)
    else:
        inference_model = build_inference_model(cfg, policy)
        if should_cache_inference_model(cfg, policy, hardware):
            INFERENCE_MODEL_CACHE[policy] = inference_model
        yield inference_model


def convert_for_inference(cfg: Config, model: Transformer, max_batch_size: float = math.inf) -> None:
    """For a frozen model that will only sample: build its copy once, and free each weight that the copy replaces."""
    if not shard.is_sharded(model):
        INFERENCE_MODEL_CACHE[model] = build_inference_model(
            cfg, model, free_sources=True, max_batch_size=max_batch_size
        )


@contextmanager
def keep_ranks_in_lockstep(policy: Transformer) -> Iterator[None]:
    """Each forward pass all-gathers weights, so a rank that has finished runs empty passes until all ranks have."""

    def announce_forward(*_: Any) -> None:
        all_reduce_any(True)

    def wait_for_other_ranks() -> None:
        with torch.no_grad():
            while all_reduce_any(False):
                Batch([], policy.device).run(policy, lambda hidden, weight: hidden)
        shard.reshard(policy)

    try:
        with policy.register_forward_pre_hook(announce_forward, prepend=True):
            yield
    except UserError:  # raised between two forward passes, so the ranks can still finish together and save
        wait_for_other_ranks()
        raise
    wait_for_other_ranks()


@torch.no_grad()
def build_inference_model(
    cfg: Config, policy: Transformer, free_sources: bool = False, max_batch_size: float = math.inf
) -> InferenceModel:
    """A weight that is frozen, unsharded and not fused or packed is shared with the policy, and takes no memory."""
    hardware = get_hardware()
    use_packing = not hardware.is_gpu and should_pack_weights(policy.device, policy.dtype, max_batch_size)
    can_copy = use_packing or free_sources or shard.fits_unsharded(policy, policy.dtype.itemsize, hardware)
    can_dequantize = shard.fits_unsharded(policy, DEQUANTIZED_SIZE_RATIO * policy.dtype.itemsize, hardware)
    with torch.device("meta"):
        copy = Transformer(replace(policy.arch, fused=policy.arch.fused or can_copy), policy.dtype)
    copy.rope_init(policy.device)

    for name in [name for name, _ in copy.named_modules()]:
        module = copy.get_submodule(name)
        sources = get_source_modules(policy, name)
        is_quantized = isinstance(sources[0], QuantizedLinear)
        if is_quantized:
            module = QuantizedLinear(module)  # type: ignore[arg-type]
        for key, tensor in gather_module_weights(sources, policy.dtype).items():
            module.register_parameter(key, nn.Parameter(tensor, requires_grad=False))
        for key, buffer in sources[0].named_buffers(recurse=False):
            setattr(module, key, buffer)
        if not isinstance(module, Linear):
            continue

        if is_quantized and can_dequantize:  # once, instead of at every token
            module = dequantize_linear(module, policy.dtype)
        if use_packing and not isinstance(module, QuantizedLinear):
            module = PackedLinear(module)
        module.adapter = build_fused_adapter(sources, policy.dtype)
        copy.set_submodule(name, module)
        if free_sources:
            for source in sources:
                source.weight = None

    inference_model = InferenceModel(copy)
    if use_packing:
        inference_model.packed_head = pack_weight(copy.head.weight)
    if cfg.compile and hardware.is_gpu:
        shard.compile_model(copy)
    if policy.device.type == "cuda" and should_use_triton(policy.dtype, hardware):
        inference_model.use_triton = True
        inference_model.cuda_graphs = CudaGraphCache()
    return inference_model


@torch.no_grad()
def sync_weights(copy: Transformer, policy: Transformer) -> None:
    """Copy the policy's trainable weights in place, so that CUDA graphs stay valid."""
    for name, module in copy.named_modules():
        if isinstance(module, LoRALinear):
            sources = get_source_modules(policy, name.removesuffix(".adapter"))
            module.load_state_dict(build_fused_adapter(sources, policy.dtype).state_dict())  # type: ignore[union-attr]
            continue
        sources = get_source_modules(policy, name)
        has_token_adapter = isinstance(getattr(sources[0], "adapter", None), TrainableTokenAdapter)
        if has_token_adapter or any(parameter.requires_grad for parameter in sources[0].parameters(recurse=False)):
            for key, tensor in gather_module_weights(sources, policy.dtype).items():
                module.get_parameter(key).copy_(tensor)


def get_source_modules(policy: Transformer, name: str) -> list[Any]:
    """The policy's modules that make up the copy's module of this name: several for a fused projection."""
    parent, _, leaf = name.rpartition(".")
    if leaf in FUSED_PROJECTIONS and not policy.arch.fused:
        return [policy.get_submodule(f"{parent}.{part}") for part in FUSED_PROJECTIONS[leaf]]
    return [policy.get_submodule(name)]


def gather_module_weights(sources: list[Any], dtype: torch.dtype) -> dict[str, Tensor]:
    """The sources' direct parameters, unsharded and concatenated by rows. 4-bit codes and scales keep their dtype."""
    weights = {}
    for key, parameter in sources[0].named_parameters(recurse=False):
        target_dtype = dtype if parameter.is_floating_point() else parameter.dtype
        parts = [gather_full_tensor(getattr(source, key), target_dtype) for source in sources]
        weights[key] = torch.cat(parts) if len(parts) > 1 else parts[0]
    adapter = getattr(sources[0], "adapter", None)
    if isinstance(adapter, TrainableTokenAdapter):
        weights["weight"] = adapter.add_delta(weights["weight"], gather_full_tensor(adapter.delta, dtype))
    return weights


def build_fused_adapter(sources: list[Any], dtype: torch.dtype) -> LoRALinear | None:
    """One adapter that computes all of the sources' adapters: their A matrices stacked, and B block-diagonal."""
    adapters = [source.adapter for source in sources if source.adapter is not None]
    if not adapters:
        return None
    a_matrices = [gather_full_tensor(adapter.lora_A, dtype) for adapter in adapters]
    b_matrices = []
    for source in sources:
        if source.adapter is None:
            b_matrices.append(a_matrices[0].new_zeros(source.out_features, 0))
        else:
            b_matrices.append(gather_full_tensor(source.adapter.lora_B, dtype))
    lora_a = torch.cat(a_matrices)
    lora_b = torch.block_diag(*b_matrices)
    fused = LoRALinear(lora_a.shape[1], len(lora_b), len(lora_a), adapters[0].scale)
    fused.lora_A = nn.Parameter(lora_a, requires_grad=False)
    fused.lora_B = nn.Parameter(lora_b, requires_grad=False)
    return fused


def dequantize_linear(source: Any, dtype: torch.dtype) -> Linear:
    module = Linear(source.in_features, source.out_features)
    module.weight = nn.Parameter(dequantize(source.weight, source.scales, dtype), requires_grad=False)
    module.bias = source.bias
    return module
