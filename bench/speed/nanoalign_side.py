"""nanoalign's side of a comparison: the real scripts, at their default settings unless the workload sets others."""

import importlib
import os
import statistics
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

import engine
import generate
import reference
from bench.commands import format_flags
from bench.speed.timing import Timings, compute_throughput, record_duration
from bench.speed.utilization import count_decode_reads
from bench.speed.workload import GRPO_NUM_SAMPLES, LEARNING_RATE, MAX_LEN, Job, Result, Workload
from configurator import Config
from data import load_chat, prepare_dataset
from files import iter_log, write_json
from model import Transformer
from ops import distributed
from run.log import get_peak_memory_gb

POLL_SECONDS = 0.05


def get_common_settings(job: Job) -> dict[str, Any]:
    return {
        "model": job.workload.model,
        "data": str(job.data_path),
        "max_len": MAX_LEN,
        "cache_dir": str(job.cache_directory),
    }


def get_last_required_step(workload: Workload) -> int:
    """The job ends once this step is logged. A profiled step's trace is complete when the next step is."""
    profile_steps = np.atleast_1d(workload.settings.get("profile_steps", [])).tolist()
    return max([workload.step_count, *(step + 1 for step in profile_steps)])


def format_hook_import(workload: Workload) -> str:
    """The text of a config file that sets the workload's episode generator, or else its reward."""
    if workload.run_episode:
        return f"from bench.speed.episodes import {workload.run_episode} as run_episode\n"
    return f"from bench.speed.rewards import {workload.reward} as reward\n"


def get_training_args(job: Job) -> list[str]:
    workload = job.workload
    # The run is one step longer than the job, so it never reaches its final evaluation, checkpoint and export.
    max_steps = get_last_required_step(workload) + 1
    settings = get_common_settings(job) | {
        "out_dir": job.run_directory,
        "batch_size": workload.batch_size,
        "lr": LEARNING_RATE,
        "lora_rank": workload.lora_rank,
        "quantize": workload.quantize,
        "max_steps": max_steps,
        "epochs": max_steps,
        "shuffle": False,
        "save_every": 10**6,
        "show_samples": 0,
    }
    config_paths = []
    if workload.task in ("online_dpo", "grpo"):
        settings["max_new_tokens"] = workload.max_new_tokens
        config_path = job.directory / "config.py"
        config_path.write_text(format_hook_import(workload))
        config_paths.append(str(config_path))
    if workload.task == "grpo":
        settings["num_samples"] = GRPO_NUM_SAMPLES
    return config_paths + format_flags(settings | workload.settings)


def read_training_result(workload: Workload, metrics_path: Path, reference_seconds: list[float]) -> Result:
    """The result of a run whose metrics.jsonl holds at least the workload's steps."""
    last_line_time = metrics_path.stat().st_mtime
    lines = list(iter_log(metrics_path))
    step_seconds = [line["time_per_1k"] * workload.batch_size / 1000 for line in lines]
    timings = Timings(
        step_seconds=step_seconds[: workload.step_count],
        reference_seconds=reference_seconds,
        last_step_end=last_line_time - sum(step_seconds[workload.step_count :]),
    )
    result: Result = compute_throughput(timings, workload.warmup_steps, workload.timed_steps * workload.batch_size)
    timed_lines = lines[workload.warmup_steps : workload.step_count]
    result["peak_gb"] = timed_lines[-1]["peak_memory_gb"]
    if workload.task == "grpo":
        result["tie_share"] = statistics.mean(line["objective/ties"] for line in timed_lines)
    return result


def exit_when_measured(job: Job, reference_seconds: list[float]) -> None:
    """Wait for the last required step in metrics.jsonl, write the job's result, and end the process at once."""
    metrics_path = job.run_directory / "metrics.jsonl"
    try:
        while len(list(iter_log(metrics_path))) < get_last_required_step(job.workload):
            time.sleep(POLL_SECONDS)
        write_json(job.result_path, read_training_result(job.workload, metrics_path, reference_seconds))
    except Exception:
        traceback.print_exc()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # a run that is stopped by a signal or an exception would first save a checkpoint


def measure_training(job: Job) -> None:
    reference_seconds: list[float] = []

    def attach_with_timer(cfg: Config, model: Transformer, name: str, forward_fn: Any, *steps: Any) -> None:
        """The precomputed reference pass precedes the first step, so metrics.jsonl does not cover it."""
        for rows in steps:
            with record_duration(reference_seconds):
                engine.attach(cfg, model, name, forward_fn, rows)

    watcher = threading.Thread(target=exit_when_measured, args=(job, reference_seconds), daemon=True)
    if distributed.get_rank() == 0:
        watcher.start()
    script = importlib.import_module(f"train_{job.workload.task}")
    with patch.object(reference, "attach", attach_with_timer):
        script.main(get_training_args(job))
    if watcher.is_alive():  # a tiny model can finish between two polls
        watcher.join()


def measure_generation(job: Job) -> Result:
    result: Result = {}
    sample = generate.sample

    def sample_with_timer(
        cfg: Config, model: Transformer, requests: Any, stop_ids: list[int], **options: Any
    ) -> list[np.ndarray]:
        timings = Timings()
        timings.start_first_step()
        completions = sample(cfg, model, requests, stop_ids, **options)
        timings.end_step()
        prompt_lengths = [len(request.prompt) for request in requests]
        completion_lengths = [len(completion) for completion in completions]
        result.update(compute_throughput(timings, warmup_steps=0, item_count=sum(completion_lengths)))
        byte_count = model.dtype.itemsize * count_decode_reads(model.arch, prompt_lengths, completion_lengths)
        result["bytes_per_s"] = byte_count / result["seconds"]
        return completions

    settings = get_common_settings(job) | {"max_new_tokens": job.workload.max_new_tokens} | job.workload.settings
    with patch.object(generate, "sample", sample_with_timer):
        generate.main(format_flags(settings))
    return result | {"peak_gb": get_peak_memory_gb()}


def measure_preparation(job: Job) -> Result:
    cfg = Config(**get_common_settings(job) | job.workload.settings)
    chat = load_chat(cfg)
    timings = Timings()
    timings.start_first_step()
    dataset = prepare_dataset(cfg.data, cfg, chat, "pairs")
    timings.end_step()
    return compute_throughput(timings, warmup_steps=0, item_count=len(dataset)) | {"peak_gb": get_peak_memory_gb()}


def run_job(job: Job) -> None:
    """Write `job.result_path`."""
    if job.workload.task == "generate":
        write_json(job.result_path, measure_generation(job))
    elif job.workload.task == "prepare":
        write_json(job.result_path, measure_preparation(job))
    else:
        measure_training(job)
