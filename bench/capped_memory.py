"""The memory plan on a real GPU whose allocator is capped at the memory of a smaller one. A part of bench.gpu_check.

python -m bench.capped_memory 24

A random model in the shape of Llama 3.2 1B takes two steps on the worst micro-batches that the plan allows, each
after a rollout. Every weight is trained if the plan says that fits, and otherwise LoRA.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import shard
from batch import Batch, answer_logps
from bench.gpu import MODEL_SHAPES
from bench.speed.random_models import write_model_once
from configurator import Sampling, Training
from engine import accumulate, count_targets, make_optimizer, update
from errors import UserError
from inference.engine import sample
from inference.sequence import Request
from model import Transformer
from ops import hardware
from packing import MAX_UNSHARED_TOKEN_RATIO, Row, Tokens
from pretrained.weights import PretrainedWeights
from run.memory_plan import CUDA_CONTEXT_BYTES, MemoryPlan, WorkloadSize, plan_memory

MAX_ROW_TOKENS = 8000
PROMPT_COUNT = 32
SAMPLES_PER_PROMPT = 8


class Settings(Training, Sampling):
    pass


def compute_loss(model: Transformer, batch: Batch) -> dict[str, Tensor]:
    return {"loss": -answer_logps(model, batch).sum()}


def make_worst_case_rows(plan: MemoryPlan, vocab_size: int) -> list[Row]:
    """The longest row, and rows that share so long a prompt that FlashAttention copies the most keys."""
    rng = np.random.default_rng(0)
    sequences = [rng.integers(vocab_size, size=plan.max_tokens)]
    completion_length = plan.token_budget // (4 * MAX_UNSHARED_TOKEN_RATIO)
    prompt = rng.integers(vocab_size, size=plan.token_budget // 2 - completion_length)
    for _ in range(2 * MAX_UNSHARED_TOKEN_RATIO):
        sequences.append(np.append(prompt, rng.integers(vocab_size, size=completion_length)))
    rows = [Row(0, [Tokens(sequences[0].astype(np.int32), np.arange(plan.max_tokens) > 0)])]
    for ids in sequences[1:]:
        rows.append(Row(len(rows), [Tokens(ids.astype(np.int32), np.arange(len(ids)) >= len(prompt))]))
    return rows


def run_steps(model_directory: Path, max_row_tokens: int) -> MemoryPlan:
    weights = PretrainedWeights(str(model_directory))
    workload = WorkloadSize(10**6, max_row_tokens, max_row_tokens)  # long enough for the defaults of a real run
    settings: dict[str, Any] = {"max_new_tokens": max_row_tokens}  # the KV cache then takes all that it may
    try:
        cfg, plan = plan_memory(Settings(**settings), weights.arch, hardware.get_hardware(), workload)
    except UserError:
        cfg, plan = plan_memory(Settings(lora_rank=16, **settings), weights.arch, hardware.get_hardware(), workload)
    print(f"lora_rank={cfg.lora_rank}, compile={cfg.compile}: {plan.describe(cfg)}")
    model = shard.build_model(cfg, weights)
    optimizers = make_optimizer(cfg, model)
    plan.apply(cfg, model, allocated_bytes=0)

    rows = make_worst_case_rows(plan, weights.arch.vocab_size)
    prompts = np.array_split(rows[0].answers[0].ids, PROMPT_COUNT)
    requests = [Request(prompt, (i,)) for prompt in prompts for i in range(SAMPLES_PER_PROMPT)]

    def train_step() -> None:
        metrics = accumulate(cfg, model, rows, compute_loss, count_targets)
        update(cfg, model, optimizers, cfg.lr, metrics["grad_norm"])

    # The first rollout precedes the optimizer's state. The second captures a CUDA graph with a full allocator cache.
    for _ in range(2):
        sample(cfg, model, requests, stop_ids=range(0, weights.arch.vocab_size, 8))
        train_step()
    return plan


def main() -> None:
    cap_bytes = int(sys.argv[1]) * 2**30
    hardware.described_hardware = hardware.Hardware(cap_bytes, has_triton=hardware.can_build_triton_kernels())
    allocator_bytes = cap_bytes - CUDA_CONTEXT_BYTES
    torch.cuda.set_per_process_memory_fraction(allocator_bytes / torch.cuda.get_device_properties(0).total_memory)

    model_directory = Path("out/gpu_models/1b")
    write_model_once(model_directory, MODEL_SHAPES["1b"], stops=False)
    plan = run_steps(model_directory, MAX_ROW_TOKENS)
    print(
        f"planned {plan.get_peak_bytes() / 1e9:.1f} GB, allocated {torch.cuda.max_memory_allocated() / 1e9:.1f} GB, "
        f"reserved {torch.cuda.max_memory_reserved() / 1e9:.1f} GB, of {allocator_bytes / 1e9:.1f} GB"
    )


if __name__ == "__main__":
    main()
