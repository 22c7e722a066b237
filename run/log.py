"""What rank 0 logs: a progress bar, metrics.jsonl, samples.jsonl, rollouts.jsonl and, on request, wandb."""

import json
import resource
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from errors import escape_control_characters
from files import atomic_write, iter_log
from ops import distributed
from run.curves import match_metrics
from run.wandb_logger import WandbLogger

PROGRESS_BAR_METRIC_COUNT = 2


def print_rank0(text: str) -> None:
    if distributed.get_rank() == 0:
        with suppress(OSError):  # the terminal may be closed
            tqdm.write(escape_control_characters(text))
            sys.stdout.flush()


def get_peak_memory_gb() -> float:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 1e9
    with suppress(OSError, IndexError):  # on Linux, getrusage would also count the parent process
        peak_kib = Path("/proc/self/status").read_bytes().split(b"VmHWM:")[1].split()[0]
        return int(peak_kib) * 1024 / 1e9
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 1e9


def append_records(path: Path, records: Iterable[dict[str, Any]]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)


def truncate_log(path: Path, last_step: int) -> None:
    """Drop the records after `last_step`. A stopped run wrote them after its last checkpoint, and they will recur."""
    with atomic_write(path) as partial:
        append_records(partial, (record for record in iter_log(path) if record["step"] <= last_step))


class Log:
    """Only rank 0 calls the methods that write."""

    def __init__(self, directory: Path, headline_metrics: list[str]) -> None:
        self.directory = directory
        self.headline_metrics = headline_metrics
        self.progress_bar = tqdm(disable=True)
        self.wandb: WandbLogger | None = None
        self.unsent_step: tuple[int, dict[str, float]] | None = None
        self.unsent_samples: list[dict[str, Any]] = []  # sent to wandb with the next step's metrics

    def show_progress_bar(self, logged_steps: int, total_steps: int) -> None:
        if distributed.get_rank() == 0:
            self.progress_bar = tqdm(
                total=total_steps, initial=logged_steps, unit="step", dynamic_ncols=True, smoothing=0.1
            )

    def truncate(self, step: int, logged_step: int, has_rollouts: bool) -> None:
        """`logged_step` is `step - 1` if the run stopped during the evaluation that follows `step`."""
        truncate_log(self.directory / "metrics.jsonl", logged_step)
        truncate_log(self.directory / "samples.jsonl", logged_step if step else -1)  # step 0 has samples too
        if has_rollouts:
            truncate_log(self.directory / "rollouts.jsonl", step)

    def connect_wandb(self, settings: dict[str, Any]) -> None:
        self.wandb = WandbLogger(self.directory, settings)

    def write_rollouts(self, step: int, records: list[dict[str, Any]]) -> None:
        if records:
            append_records(self.directory / "rollouts.jsonl", ({"step": step} | record for record in records))

    def write_samples(self, step: int, samples: list[dict[str, Any]]) -> None:
        records = [{"step": step} | sample for sample in samples]
        self.unsent_samples += records
        append_records(self.directory / "samples.jsonl", records)

    def write_step(self, step: int, metrics: dict[str, float], samples: list[dict[str, Any]]) -> None:
        if samples:
            self.write_samples(step, samples)
        append_records(self.directory / "metrics.jsonl", [{"step": step} | metrics])
        self.unsent_step = (step, metrics)
        names = match_metrics(self.headline_metrics, metrics)
        self.progress_bar.set_postfix({name: metrics[name] for name in names[:PROGRESS_BAR_METRIC_COUNT]}, False)
        self.progress_bar.update()

    def send_to_wandb(self) -> None:
        """Send the last written step. This may wait for the network, so it follows any save."""
        if self.wandb and self.unsent_step:
            self.wandb.log_step(*self.unsent_step, self.unsent_samples)
        self.unsent_step = None
        self.unsent_samples = []

    def close(self) -> None:
        self.progress_bar.close()
        self.send_to_wandb()
        if self.wandb:
            self.wandb.close()
