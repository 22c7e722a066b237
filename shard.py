"""FSDP2. `build_model` is the whole sequence: build on the meta device, shard, rope_init, load.

A single process is not sharded, unless it offloads to the CPU.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from configurator import Config, Training
from errors import UserError, suggest_name
from lora import QuantizedLinear, add_lora, quantize_base
from model import Architecture, Transformer
from ops.compile import compile_block
from ops.distributed import GlooAllGather, GlooReduceScatter, build_device_mesh, get_device, uses_nccl, world_size
from ops.hardware import Hardware, get_hardware
from pretrained.loader import load_weights
from pretrained.weights import PretrainedWeights

ShardCondition = Callable[[str, nn.Module], bool]  # (module name, module) -> whether it is an FSDP unit
MAX_UNSHARDED_MEMORY_FRACTION = 1 / 5  # of a rank's memory, for a full copy of the model


def build_model(
    cfg: Config, weights: PretrainedWeights, new_token: int | None = None, frozen: bool = False, sharded: bool = True
) -> Transformer:
    """The model, with this rank's shard of each weight loaded. For `new_token`, see lora.TrainableTokenAdapter."""
    model = build_meta_model(cfg, weights.arch, frozen, new_token)
    get_hardware()  # its first call is a collective, so make it while all ranks are here
    if sharded:
        shard_model(model, make_shard_conditions(model, cfg.custom_sharded_layers), cfg)
    if cfg.compile:
        compile_model(model)
    model.to_empty(device="cpu" if cfg.cpu_offload and sharded else get_device())
    model.rope_init(get_device())
    load_weights(model, weights, cfg.seed)
    return model


def build_meta_model(cfg: Config, arch: Architecture, frozen: bool, new_token: int | None = None) -> Transformer:
    """Shapes and dtypes, but no memory. A frozen model has no adapters and no fp32 master weights."""
    with torch.device("meta"):
        model = Transformer(arch, getattr(torch, cfg.dtype))
    for name, parameter in model.named_parameters():
        if parameter.ndim == 0:
            raise UserError(f"model.py: {name} is a scalar, which FSDP cannot shard. Give it the shape [1].")
    if frozen or not isinstance(cfg, Training):
        return model.requires_grad_(False).to(model.dtype)
    if cfg.lora_rank:
        scale = (cfg.lora_alpha or 0) / cfg.lora_rank
        add_lora(model, cfg.lora_rank, scale, cfg.lora_targets, new_token, cfg.seed)
    if cfg.quantize:
        quantize_base(model)
    if cfg.ac_mode in ("full", "selective"):  # under "auto", the memory plan sets the thresholds
        interval = cfg.ac_option if cfg.ac_mode == "selective" else 1
        for i in range(0, arch.num_layers, interval):
            model.activation_checkpoint_thresholds[i] = -math.inf
    return model


def make_shard_conditions(model: Transformer, custom_sharded_layers: Sequence[str]) -> list[ShardCondition]:
    """Every transformer block, and the modules whose names end in one of `custom_sharded_layers`."""

    def has_suffix(name: str, suffix: str) -> bool:
        return f".{name}".endswith("." + suffix.removeprefix("model."))

    # FSDP all-gathers a module when it is called, so a container, which never is, cannot be a unit.
    callable_names = [name for name, module in model.named_modules() if type(module).forward is not nn.Module.forward]
    for suffix in custom_sharded_layers:
        if not any(has_suffix(name, suffix) for name in [*callable_names, "lm_head"]):
            hint = suggest_name(suffix, {name.rpartition(".")[2] for name in callable_names})
            raise UserError(f"custom_sharded_layers: {suffix} matches no module that can be an FSDP unit.{hint}")

    def is_block(name: str, module: nn.Module) -> bool:
        return module in model.layers

    def is_custom_unit(name: str, module: nn.Module) -> bool:
        if module is model.embed_tokens and model.arch.tie_word_embeddings:
            return False  # a tied weight is used first and last, so it stays in the root unit
        return any(has_suffix(name, suffix) for suffix in custom_sharded_layers)

    return [is_block, is_custom_unit]


def shard_model(model: Transformer, conditions: Sequence[ShardCondition], cfg: Config) -> None:
    """Make each module that meets a condition an FSDP unit, bottom-up. The root unit takes the remaining parameters."""
    if world_size() == 1 and not cfg.cpu_offload:
        return
    from torch.distributed import fsdp  # slow to import

    options: dict[str, Any] = {
        "mesh": build_device_mesh(cfg.hybrid_shard),
        "mp_policy": fsdp.MixedPrecisionPolicy(model.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
        "reshard_after_forward": should_reshard_after_forward(model, cfg, get_hardware()),
    }
    if cfg.cpu_offload:
        options["offload_policy"] = fsdp.CPUOffloadPolicy(pin_memory=torch.cuda.is_available())
    for name, module in reversed(list(model.named_modules())):
        if module is model or any(condition(name, module) for condition in conditions):
            unit: Any = fsdp.fully_shard(module, **options)
            # The loss is already divided by the whole step's count, so gradients are summed and not averaged.
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
            if not uses_nccl():
                unit.set_custom_all_gather(GlooAllGather())
                unit.set_custom_reduce_scatter(GlooReduceScatter())


def should_reshard_after_forward(model: Transformer, cfg: Config, hardware: Hardware) -> bool:
    """If not, each rank holds all weights in the compute dtype, and their fp32 gradients, throughout a step."""
    if cfg.reshard_after_forward is not None:
        return cfg.reshard_after_forward
    if cfg.cpu_offload:
        return True
    bytes_per_parameter = model.dtype.itemsize
    if isinstance(cfg, Training) and not cfg.lora_rank:  # this holds for the run's frozen models too
        bytes_per_parameter += torch.float32.itemsize
    return not fits_unsharded(model, bytes_per_parameter, hardware)


def fits_unsharded(model: nn.Module, bytes_per_parameter: float, hardware: Hardware) -> bool:
    return count_parameters(model) * bytes_per_parameter < MAX_UNSHARDED_MEMORY_FRACTION * hardware.memory_bytes


def count_parameters(module: nn.Module) -> float:
    """4-bit codes and scales count by their size in bf16 elements."""
    count = 0.0
    for parameter in module.parameters():
        if parameter.is_floating_point():
            count += parameter.numel()
        else:
            count += parameter.numel() / torch.bfloat16.itemsize
    return count


def is_sharded(module: nn.Module) -> bool:
    return hasattr(module, "unshard")


def reshard(model: Any) -> None:
    """Free the all-gathered weights, which a forward pass with no backward pass leaves in place of the shards."""
    for module in model.modules():
        if is_sharded(module):
            module.reshard()


def set_gradient_sync(model: Any, cfg: Config, is_last_micro_batch: bool) -> None:
    """With reshard_after_forward=False, reduce-scatter the gradients only in the step's last micro-batch."""
    if is_sharded(model) and not should_reshard_after_forward(model, cfg, get_hardware()):
        model.set_requires_gradient_sync(is_last_micro_batch)
        model.set_reshard_after_backward(is_last_micro_batch)


def compile_model(model: Transformer) -> None:
    model.is_compiled = True
    for block in model.layers:
        # FSDP's hooks cannot run inside a graph, and a graph would save dequantized 4-bit weights for backward.
        submodules = [module for module in block.modules() if module is not block]
        if not any(is_sharded(module) or isinstance(module, QuantizedLinear) for module in submodules):
            compile_block(block)
