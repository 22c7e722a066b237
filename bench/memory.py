"""Peak memory of DPO: measured for each memory option, or estimated for hardware that is not available.

    python -m bench.memory measure DATA_DIRECTORY
    python -m bench.memory estimate 8 config/llama3_1_8b.py        # 8 GPUs; any --setting may follow
    python -m bench.memory estimate 1 config/llama3_1_8b_lora.py --card=24 --tokens=4000
    python -m bench.memory grid                                    # the memory plan beside torch's tracker

An estimate runs the real model and sharding on fake tensors in a fake process group, under torch's memory
tracker. It counts tensors only. It needs the model's config.json, and --model may name that file.
"""

import argparse
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import shard
from batch import Batch, answer_logps
from bench.rows import read_jsonl
from bench.speed.measurement import measure_job
from bench.speed.workload import Job, Workload
from configurator import get_cli_args, load_config
from files import read_json
from model import Architecture, Transformer
from ops.dtensor import get_local_shard
from ops.hardware import Hardware
from ops.quantized import load_bitsandbytes_ops
from packing import Row, Tokens, in_batches
from pretrained.architecture import read_architecture
from pretrained.weights import read_config
from run.memory_plan import MemoryPlan, WorkloadSize, plan_memory
from train_dpo import Settings

CPU = torch.device("cpu")
TRACKED_SEQUENCE_TOKENS = 128  # a recurrence over one long sequence would take minutes on fake tensors
CONFIG_KEYS = (
    "model_type",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
    "tie_word_embeddings",
)
CONFIG_VALUES = {
    "Qwen3 0.6B": ("qwen3", 1024, 3072, 28, 16, 8, 128, 151936, True),
    "Qwen3.5 0.8B": ("qwen3_5_text", 1024, 3584, 24, 8, 2, 256, 248320, True),
    "Qwen3.5 9B": ("qwen3_5_text", 4096, 12288, 32, 16, 4, 256, 248320, False),
    "Gemma 3 1B": ("gemma3_text", 1152, 6912, 26, 4, 1, 256, 262144, True),
    "Llama 3.2 1B": ("llama", 2048, 8192, 16, 32, 8, 64, 128256, True),
    "OLMo 2 1B": ("olmo2", 2048, 8192, 16, 16, 16, 128, 100352, False),
    "Llama 3.1 8B": ("llama", 4096, 14336, 32, 32, 8, 128, 128256, False),
}
MODEL_CONFIGS = {name: dict(zip(CONFIG_KEYS, values, strict=True)) for name, values in CONFIG_VALUES.items()}
MODEL_CONFIGS["Qwen3.5 0.8B"]["linear_num_value_heads"] = 16


class GridCase(NamedTuple):
    model: str
    settings: dict[str, Any]
    gpu_count: int
    gpu_gib: int
    max_row_tokens: int


LORA = {"lora_rank": 16}
GRID = [
    GridCase("Llama 3.1 8B", LORA, 1, 24, 4000),
    GridCase("Llama 3.1 8B", LORA | {"quantize": True}, 1, 12, 4000),
    GridCase("Llama 3.1 8B", {}, 4, 48, 4000),
    GridCase("Llama 3.1 8B", {"ref_mem_strategy": "copy"}, 8, 80, 16000),
    GridCase("Llama 3.1 8B", LORA, 2, 24, 8000),
    GridCase("Llama 3.2 1B", {}, 1, 80, 1000),
    GridCase("Llama 3.2 1B", {}, 2, 80, 1000),
    GridCase("Llama 3.2 1B", {}, 2, 24, 8000),
    GridCase("Qwen3 0.6B", {}, 1, 16, 8000),
    GridCase("Qwen3 0.6B", LORA, 1, 8, 500),
    GridCase("Qwen3.5 0.8B", {}, 1, 24, 4000),
    GridCase("Gemma 3 1B", {}, 1, 24, 4000),
    GridCase("OLMo 2 1B", LORA, 1, 12, 16000),
]
MEMORY_OPTIONS: list[tuple[dict[str, Any], tuple[int, ...]]] = [  # settings, and the world sizes at which they matter
    ({}, (1, 2)),
    ({"ref_mem_strategy": "copy"}, (1, 2)),
    ({"ref_mem_strategy": "offload"}, (1, 2)),
    ({"lora_rank": 16}, (1, 2)),
    ({"ac_mode": "full"}, (1, 2)),
    ({"ac_mode": "selective"}, (1, 2)),
    ({"cpu_offload": True}, (1, 2)),
    ({"reshard_after_forward": True}, (2,)),
    ({"reshard_after_forward": True, "custom_sharded_layers": ["mlp"]}, (2,)),
    ({"hybrid_shard": True}, (2,)),
]


def measure_options(data_directory: Path) -> None:
    """One step after the warm-up, on the same 8 short pairs."""
    print("| Setting | Ranks | Pairs/s | Peak GB per rank |\n|---|---|---|---|")
    workload = Workload(task="dpo", dataset="short_train", batch_size=8, timed_steps=1)
    rows = read_jsonl(data_directory / "short_train.jsonl")[: workload.batch_size] * workload.step_count
    for settings, world_sizes in MEMORY_OPTIONS:
        label = ", ".join(f"`{name}={value}`" for name, value in settings.items()) or "defaults"
        for world_size in world_sizes:
            variant = replace(workload, world_size=world_size, settings=settings)
            result = measure_job(Job("nanoalign", variant, Path("out/memory/job")), rows)
            print(f"| {label} | {world_size} | {result['rate']:.2f} | {result['peak_gb']:.2f} |", flush=True)


def describe_gpus(gpu_count: int, gpu_gib: int) -> Hardware:
    return Hardware(gpu_gib * 2**30, world_size=gpu_count, local_world_size=gpu_count)


def plan_run(cfg: Settings, arch: Architecture, hardware: Hardware, max_row_tokens: int) -> tuple[Settings, MemoryPlan]:
    return plan_memory(cfg, arch, hardware, WorkloadSize(1, 0, max_row_tokens))


def track_peak_bytes(cfg: Settings, plan: MemoryPlan, arch: Architecture, hardware: Hardware) -> float:
    """On one GPU, over a step of two of the largest micro-batches, in which every token is a target."""
    if cfg.cpu_offload or cfg.ref_mem_strategy == "offload" or cfg.hybrid_shard:
        sys.exit("an estimate cannot tell CPU from GPU memory, or one node from another: disable offload and hybrid")
    if cfg.quantize:
        load_bitsandbytes_ops()
    sequences = []
    for first_token, part in enumerate(in_batches(range(plan.max_tokens), TRACKED_SEQUENCE_TOKENS)):
        length = len(part) + 1
        sequences.append(Tokens(np.full(length, first_token, np.int32), np.arange(length) > 0))
    batch = Batch([Row(0, sequences)], CPU)
    policy = shard.build_meta_model(cfg, arch, frozen=False)
    models = [policy]
    if cfg.needs_reference_copy():
        models.append(shard.build_meta_model(cfg, arch, frozen=True))
    if cfg.ac_mode == "auto":
        policy.activation_checkpoint_thresholds = plan.get_checkpoint_thresholds()

    with simulate_gpus(hardware, int(plan.estimate.get_key_copy_bytes(plan.token_budget))):
        for model in models:
            allocate_fake_parameters(model)
            if hardware.world_size > 1:
                shard.shard_model(model, shard.make_shard_conditions(model, cfg.custom_sharded_layers), cfg)
        # Fused AdamW works in place, so its two moments are all that it holds.
        trained = [get_local_shard(parameter) for parameter in policy.get_trainable_parameters().values()]
        moments = [torch.empty_like(parameter) for parameter in trained * 2]
        tracker = Tracker()
        tracker.track_external(*moments)
        for model in models:
            tracker.track_external(*map(get_local_shard, model.parameters()))
        with tracker:
            for is_last_micro_batch in (False, True):
                shard.set_gradient_sync(policy, cfg, is_last_micro_batch)
                logps = [answer_logps(model, batch).sum() for model in reversed(models)]
                torch.stack(logps).sum().backward()
                tracker.reset_mod_stats()
        return tracker.get_tracker_snapshot("peak")[CPU]["Total"]


@contextmanager
def simulate_gpus(hardware: Hardware, key_copy_bytes: int) -> Iterator[None]:
    """Fake CPU tensors in a fake process group, with the choices that this hardware would get."""

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return AttentionAllocations.apply(q, k, v, key_copy_bytes)

    with ExitStack() as stack:
        stack.enter_context(mock.patch("torch.cuda.is_available", return_value=False))
        stack.enter_context(mock.patch("ops.hardware.described_hardware", hardware))
        stack.enter_context(mock.patch("shard.uses_nccl", return_value=True))
        stack.enter_context(mock.patch("batch.make_tree_attention", return_value=attend))
        if hardware.world_size > 1:
            torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=hardware.world_size)
            stack.callback(torch.distributed.destroy_process_group)
            mesh = init_device_mesh("cpu", (hardware.world_size,))
            stack.enter_context(mock.patch("shard.build_device_mesh", return_value=mesh))
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        yield


def allocate_fake_parameters(model: Transformer) -> None:
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            fake_tensor = torch.empty(parameter.shape, dtype=parameter.dtype)
            setattr(module, name, torch.nn.Parameter(fake_tensor, parameter.requires_grad))
    model.rope_init(CPU)


class AttentionAllocations(torch.autograd.Function):
    """Allocates what FlashAttention does. The kernel's key copies are invisible to the tracker, so they are given."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, key_copy_bytes: int) -> Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.key_copy_bytes = key_copy_bytes
        return torch.empty_like(q)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [torch.empty_like(tensor) for tensor in ctx.saved_tensors]
        torch.empty(ctx.key_copy_bytes, dtype=torch.uint8)
        return *gradients, None


class Tracker(MemTracker):
    def _track_module_params_and_buffers(self, module: Any, install_grad_hooks: bool = True) -> tuple[int, int]:
        """The hooks only label gradients, and frozen weights cannot take them."""
        return super()._track_module_params_and_buffers(module, install_grad_hooks=False)


def print_estimate(gpu_count: int, args: list[str]) -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--card", type=int, default=80, help="GiB of one GPU")
    parser.add_argument("--tokens", type=int, default=0, help="in the longest row")
    options, setting_args = parser.parse_known_args(args)
    cfg = load_config(Settings, setting_args)
    model_config = read_json(Path(cfg.model)) if Path(cfg.model).is_file() else read_config(cfg.model)
    arch = read_architecture(model_config)
    hardware = describe_gpus(gpu_count, options.card)
    cfg, plan = plan_run(cfg, arch, hardware, options.tokens)
    print(f"planned: {plan.describe(cfg)}")
    tracked_bytes = track_peak_bytes(cfg, plan, arch, hardware)
    print(f"tracked: {tracked_bytes / 1e9:.1f} GB, of the {plan.usable_bytes / 1e9:.1f} GB that tensors may use")


def print_grid() -> None:
    print("| Shape | Training | GPUs x GiB | Longest row | Budget | Checkpointed | Planned GB | Tracked | Usable |")
    print("|---" * 9 + "|")
    for case in GRID:
        arch = read_architecture(MODEL_CONFIGS[case.model])
        hardware = describe_gpus(case.gpu_count, case.gpu_gib)
        cfg, plan = plan_run(Settings(**case.settings), arch, hardware, case.max_row_tokens)
        cells = [
            case.model,
            ", ".join(f"{name}={value}" for name, value in case.settings.items()) or "every weight",
            f"{case.gpu_count} x {case.gpu_gib}",
            f"{case.max_row_tokens:,}",
            f"{plan.token_budget:,}",
            f"{plan.count_checkpointed_layers()}/{arch.num_layers}",
            f"{plan.get_peak_bytes() / 1e9:.1f}",
            f"{track_peak_bytes(cfg, plan, arch, hardware) / 1e9:.1f}",
            f"{plan.usable_bytes / 1e9:.1f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    match get_cli_args():
        case ["measure", data_directory]:
            measure_options(Path(data_directory))
        case ["estimate", gpu_count, *args]:
            print_estimate(int(gpu_count), args)
        case ["grid"]:
            print_grid()
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
