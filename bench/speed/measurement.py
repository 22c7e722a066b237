"""Measuring one side of one workload in a worker process."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from bench.commands import get_python_command
from bench.rows import JsonRow, write_jsonl
from bench.speed.utilization import OFFLINE_TASKS, count_training_flops
from bench.speed.workload import Baseline, Job, Result
from files import read_json

LOG_TAIL_CHARACTERS = 3000


def install_requirements(requirements: str, libraries_directory: Path) -> Path:
    """Install a baseline's packages apart from the environment's, once. Returns the directory to import from."""
    packages = requirements.split()
    target = libraries_directory / packages[0]
    if not target.exists():
        command = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", f"--target={target}", *packages]
        subprocess.run(command, check=True)
    return target


def get_baseline_environment(baseline: Baseline, libraries_directory: Path) -> dict[str, str]:
    environment = dict(os.environ)
    if baseline.requirements:
        search_path = [str(install_requirements(baseline.requirements, libraries_directory))]
        if environment.get("PYTHONPATH"):
            search_path.append(environment["PYTHONPATH"])
        environment["PYTHONPATH"] = os.pathsep.join(search_path)
    if baseline.expandable_segments:
        environment["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    return environment


def measure_job(job: Job, rows: list[JsonRow], libraries_directory: Path = Path("out/libraries")) -> Result:
    """The job's figures. If the worker fails, the result has only `failed`, and the end of its log is printed.

    `job.directory` is emptied first, so that no cache is warm. It keeps the log, and a run's metrics and traces.
    """
    shutil.rmtree(job.directory, ignore_errors=True)
    write_jsonl(job.data_path, rows)
    job.save()
    environment = None
    if job.side == "baseline":
        environment = get_baseline_environment(job.workload.baseline, libraries_directory)

    command = [*get_python_command(job.workload.world_size), "-m", "bench.speed.worker", str(job.directory)]
    log_path = job.directory / "log.txt"
    start_time = time.time()
    with log_path.open("wb") as log:
        subprocess.run(command, env=environment, stdout=log, stderr=subprocess.STDOUT)

    # The exit status says nothing: rank 0 of a training job exits as soon as it has a result, which fails other ranks.
    result = read_json(job.result_path)
    if not result:
        print(log_path.read_text(encoding="utf-8", errors="replace")[-LOG_TAIL_CHARACTERS:], file=sys.stderr)
        return {"failed": True}
    result["startup_seconds"] = result.pop("ready_at") - start_time
    if job.side == "nanoalign" and job.workload.task in OFFLINE_TASKS:
        result["flops_per_s"] = count_training_flops(job) / result["seconds"]
    return result
