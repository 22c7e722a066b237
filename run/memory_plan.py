"""The automatic settings, as a function of the hardware. A run that cannot fit is refused before loading."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import shard
from configurator import Config, Training
from errors import UserError
from model import Architecture, Transformer
from ops.distributed import all_gather_object
from ops.hardware import Hardware
from run.memory_estimate import MemoryEstimate, estimate_memory

USABLE_MEMORY_FRACTION = 0.94  # the rest is lost to fragmentation
CUDA_CONTEXT_BYTES = 2**30  # CUDA's and NCCL's own allocations
MIN_GPU_TOKEN_BUDGET = 512  # below this, activation checkpointing is the cheaper way to save memory
MAX_GPU_TOKEN_BUDGET = 12288
TOKEN_BUDGET_ALIGNMENT = 256
INFERENCE_GPU_TOKEN_BUDGET = 8192
CPU_TOKEN_BUDGET = 1024
# In fp32, a model narrower than this gets half the budget, at which its activations stay in the CPU's cache.
MIN_HIDDEN_SIZE_FOR_FULL_BUDGET = 1024
# Compiling takes about 20 seconds, so it is the default only for GPU runs of at least this many parameters x tokens
# per rank. On a CPU it gains only a few percent over ops/layers.py.
MIN_WORK_FOR_COMPILE = 1e16


class WorkloadSize(NamedTuple):
    """Of the dataset. Completions that the run will sample are not included."""

    step_count: int
    mean_row_tokens: float
    max_row_tokens: int


@dataclass
class MemoryPlan:
    estimate: MemoryEstimate
    usable_bytes: float
    token_budget: int
    max_row_tokens: int

    @property
    def max_tokens(self) -> int:
        """In the largest micro-batch."""
        return max(self.token_budget, self.max_row_tokens)

    def get_checkpoint_thresholds(self, unplanned_bytes: float = 0) -> list[float]:
        """For each layer, the micro-batch size above which it uses activation checkpointing.

        The first layers come first: when backward recomputes them, the others have freed their activations.
        """
        usable_bytes = self.usable_bytes - unplanned_bytes
        layer_counts = range(self.estimate.num_layers)
        return [self.estimate.get_max_tokens(usable_bytes, count, self.token_budget) for count in layer_counts]

    def count_checkpointed_layers(self) -> int:
        """In the largest micro-batch."""
        return sum(self.max_tokens > threshold for threshold in self.get_checkpoint_thresholds())

    def get_peak_bytes(self) -> float:
        return self.estimate.get_peak_bytes(self.max_tokens, self.count_checkpointed_layers(), self.token_budget)

    def get_min_peak_bytes(self) -> float:
        """With activation checkpointing in every layer."""
        return self.estimate.get_peak_bytes(self.max_tokens, self.estimate.num_layers, self.token_budget)

    def fits(self) -> bool:
        return self.get_min_peak_bytes() <= self.usable_bytes

    def apply(self, cfg: Training, model: Transformer, allocated_bytes: int) -> None:
        """Set the model's activation checkpointing.

        `allocated_bytes` is the GPU memory that the script took after the policy was built. The plan included a
        reference model, but not a reward model or a teacher.
        """
        if cfg.ac_mode == "auto":
            unplanned_bytes = max(all_gather_object(max(allocated_bytes - self.estimate.reference_bytes, 0)))
            model.activation_checkpoint_thresholds = self.get_checkpoint_thresholds(unplanned_bytes)

    def describe(self, cfg: Training) -> str:
        budget = f"micro-batches of {self.token_budget:,} tokens"
        if cfg.ac_mode != "auto":
            return f"{budget}, with ac_mode={cfg.ac_mode}"
        checkpointing = "no activation checkpointing"
        if self.count_checkpointed_layers():
            layers = f"{self.count_checkpointed_layers()} of {self.estimate.num_layers} layers"
            checkpointing = f"activation checkpointing in {layers} at {self.max_tokens:,} tokens"
        return f"{budget}; {checkpointing}; about {self.get_peak_bytes() / 1e9:.1f} GB of tensors per rank"


def resolve_auto_settings[S: Config](cfg: S, arch: Architecture, hardware: Hardware, tokens_per_rank: float = 0) -> S:
    """Choose dtype, compile and micro_batch_tokens where they are unset. For training, call plan_memory instead."""
    if cfg.dtype == "auto":
        cfg = cfg.replace(dtype="bfloat16" if hardware.has_fast_bfloat16 else "float32")
    if cfg.compile is None:
        approximate_parameters = 4 * arch.num_layers * arch.hidden_size * arch.intermediate_size
        is_long_run = tokens_per_rank * approximate_parameters > MIN_WORK_FOR_COMPILE
        cfg = cfg.replace(compile=hardware.is_gpu and hardware.has_triton and is_long_run)
    if not cfg.micro_batch_tokens:
        token_budget = CPU_TOKEN_BUDGET
        if hardware.is_gpu:
            token_budget = INFERENCE_GPU_TOKEN_BUDGET
        elif cfg.dtype == "float32" and arch.hidden_size < MIN_HIDDEN_SIZE_FOR_FULL_BUDGET:
            token_budget //= 2
        cfg = cfg.replace(micro_batch_tokens=token_budget)
    return cfg


def plan_memory[T: Training](
    cfg: T, arch: Architecture, hardware: Hardware, workload: WorkloadSize
) -> tuple[T, MemoryPlan]:
    """The settings with every automatic choice made, and their plan."""
    resolved_cfg, plan = estimate_plan(cfg, arch, hardware, workload)
    is_overridden = cfg.ac_mode != "auto" or cfg.optimizer  # the estimate assumes AdamW
    if plan.fits() or is_overridden:
        return resolved_cfg, plan
    remedies = find_remedies(cfg, arch, hardware, workload, plan) or ["a smaller model"]
    raise UserError(
        f"this run needs {plan.get_min_peak_bytes() / 1e9:.1f} GB on each rank, for {plan.max_tokens:,} tokens with "
        f"activation checkpointing in every layer, and {plan.usable_bytes / 1e9:.1f} of its "
        f"{hardware.memory_bytes / 1e9:.1f} GB are usable. It would fit with {', or '.join(remedies)}. "
        "To try anyway, set ac_mode=full."
    )


def estimate_plan[T: Training](
    cfg: T, arch: Architecture, hardware: Hardware, workload: WorkloadSize
) -> tuple[T, MemoryPlan]:
    num_samples, completions_per_row = cfg.get_rollout_shape() or (0, 0)
    tokens_per_row = workload.mean_row_tokens + num_samples * cfg.max_new_tokens
    tokens_per_rank = workload.step_count * cfg.batch_size * tokens_per_row / hardware.world_size
    max_row_tokens = workload.max_row_tokens + completions_per_row * cfg.max_new_tokens
    if cfg.runs_episodes():
        max_row_tokens = max(max_row_tokens, cfg.max_len)

    has_auto_budget = not cfg.micro_batch_tokens
    cfg = resolve_auto_settings(cfg, arch, hardware, tokens_per_rank)
    estimate = estimate_memory(cfg, shard.build_meta_model(cfg, arch, frozen=False), hardware)
    usable_bytes = USABLE_MEMORY_FRACTION * hardware.memory_bytes - CUDA_CONTEXT_BYTES

    token_budget = cfg.micro_batch_tokens
    if has_auto_budget and hardware.is_gpu:
        checkpointed_layers = arch.num_layers if cfg.ac_mode == "full" else 0
        max_budget = int(estimate.get_max_token_budget(usable_bytes, checkpointed_layers))
        aligned_budget = max_budget // TOKEN_BUDGET_ALIGNMENT * TOKEN_BUDGET_ALIGNMENT
        token_budget = min(max(aligned_budget, MIN_GPU_TOKEN_BUDGET), MAX_GPU_TOKEN_BUDGET)
    if has_auto_budget and num_samples:
        # Each micro-batch of a prompt's samples computes the prompt again, so leave room for more than the prompt.
        prompt_multiple = 4 if cfg.runs_episodes() else 2
        affordable_budget = estimate.get_max_token_budget(usable_bytes, 0)
        shared_prompt_budget = min(prompt_multiple * workload.mean_row_tokens, affordable_budget)
        token_budget = max(token_budget, int(shared_prompt_budget))
    plan = MemoryPlan(estimate, usable_bytes, token_budget, max_row_tokens)
    return cfg.replace(micro_batch_tokens=token_budget), plan


def find_remedies(
    cfg: Training, arch: Architecture, hardware: Hardware, workload: WorkloadSize, plan: MemoryPlan
) -> list[str]:
    """Descriptions of the single changes with which the run would fit."""
    changes: dict[str, dict[str, Any]] = {}
    if cfg.lora_rank:
        changes["quantize=True"] = {"quantize": True}
    else:
        lora = {"lora_rank": 16, "lora_alpha": 32.0}
        changes["lora_rank=16"] = lora
        changes["quantize=True and lora_rank=16"] = lora | {"quantize": True}
    if hardware.is_gpu:
        changes["cpu_offload=True"] = {"cpu_offload": True}
        changes["micro_batch_tokens=0"] = {"micro_batch_tokens": 0}

    remedies = []
    for description, settings in changes.items():
        with suppress(UserError):  # such as a layer width that cannot be quantized
            _, changed_plan = estimate_plan(cfg.replace(**settings), arch, hardware, workload)
            if changed_plan.fits():
                remedies.append(description)

    if hardware.is_gpu and not cfg.hybrid_shard:
        for doublings in range(1, 8):
            cluster = replace(hardware, world_size=hardware.world_size * 2**doublings)
            _, cluster_plan = estimate_plan(cfg, arch, cluster, workload)
            if cluster_plan.fits():
                remedies.append(f"{cluster.world_size} GPUs")
                break

    max_tokens = int(plan.estimate.get_max_tokens(plan.usable_bytes, arch.num_layers, plan.token_budget))
    if max_tokens > plan.token_budget and replace(plan, max_row_tokens=max_tokens).fits():
        remedies.append(f"rows of at most {max_tokens:,} tokens, counting all of a row's completions (max_len)")
    return remedies
