"""Makes CPU ranks take a GPU's automatic choices, and records each step. A test's config file calls `simulate`."""

import functools
import math
import warnings
from pathlib import Path
from unittest import mock

import torch

import engine
import shard
from ops import compile as compile_module
from ops.distributed import get_rank, world_size
from ops.dtensor import gather_full_tensor
from ops.hardware import Hardware

foreach_copy = torch._foreach_copy_
check_finite = engine.check_finite
set_gradient_sync = shard.set_gradient_sync
# A row of the nine test pairs has about 40 to 170 tokens, so activation checkpointing starts and stops within a step.
CHECKPOINT_THRESHOLDS = [60, 100, math.inf]


def simulate(gpu_gib, record_path, backend="aot_eager", recompile=False, copy_like_cuda=True):
    """Undoes the previous call. `recompile` discards all graphs before each step's last micro-batch."""
    restore()
    ignore_dynamo_warning()
    if backend != getattr(simulate, "backend", backend):
        discard_graphs()
    simulate.backend = backend
    patches = {
        "ops.hardware.described_hardware": Hardware(gpu_gib * 2**30, world_size(), world_size()),
        "ops.compile.BACKEND": backend,
        "run.memory_plan.MIN_WORK_FOR_COMPILE": 0,  # as in a run of any real length
        "run.memory_plan.MemoryPlan.get_checkpoint_thresholds": lambda *_: CHECKPOINT_THRESHOLDS,
        "engine.check_finite": functools.partial(record_step, Path(record_path), []),
    }
    if recompile:
        patches["shard.set_gradient_sync"] = recompile_in_last_micro_batch
    if copy_like_cuda:
        patches["torch._foreach_copy_"] = foreach_copy_through_float
    for target, value in patches.items():
        mock.patch(target, value).start()


def ignore_dynamo_warning():
    """torch hides this warning from users, but not from the ranks of a test, which make warnings errors."""
    warnings.filterwarnings("ignore", "The .grad attribute of a Tensor that is not a leaf", module="torch")


def restore():
    mock.patch.stopall()


def discard_graphs():
    compile_module.maybe_compile.cache_clear()
    torch.compiler.reset()


def recompile_in_last_micro_batch(model, cfg, is_last_micro_batch):
    if is_last_micro_batch:
        torch.compiler.reset()
    set_gradient_sync(model, cfg, is_last_micro_batch)


def foreach_copy_through_float(destinations, sources, **options):
    """CUDA's kernel converts each element to float and back, which turns every bf16 NaN into the pattern 0x7FFF."""
    foreach_copy(destinations, sources, **options)
    for destination in destinations:
        if destination.dtype == torch.bfloat16:
            destination.view(torch.int16)[destination.isnan()] = 0x7FFF


def record_step(path, steps, model, rows, metrics):
    """It replaces the last call in engine.accumulate."""
    weights = {}
    gradients = {}
    for name, parameter in model.get_trainable_parameters().items():
        weights[name] = gather_full_tensor(parameter, torch.float32).clone()
        gradients[name] = gather_full_tensor(parameter.grad, torch.float32).clone()
    step = {
        "rows": [(row.answers, row.values) for row in rows],
        "weights": weights,
        "gradients": gradients,
        "loss": metrics["loss"],
        "choices": (model.dtype, model.is_compiled, shard.is_sharded(model)),
    }
    steps.append(step)
    if get_rank() == 0:
        torch.save(steps, path)
    check_finite(model, rows, metrics)
