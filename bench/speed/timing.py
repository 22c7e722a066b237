"""Timers, and the one formula that turns either side's durations into its throughput."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch


def get_synchronized_time() -> float:
    """Seconds since the epoch, once the GPU has finished its queued kernels."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.time()


@contextmanager
def record_duration(durations: list[float]) -> Iterator[None]:
    start = get_synchronized_time()
    yield
    durations.append(get_synchronized_time() - start)


@dataclass
class Timings:
    step_seconds: list[float] = field(default_factory=list)
    reference_seconds: list[float] = field(default_factory=list)  # each batch of a precomputed reference pass
    last_step_end: float = 0.0  # seconds since the epoch

    def start_first_step(self) -> None:
        self.last_step_end = get_synchronized_time()

    def end_step(self) -> None:
        now = get_synchronized_time()
        self.step_seconds.append(now - self.last_step_end)
        self.last_step_end = now


def compute_throughput(timings: Timings, warmup_steps: int, item_count: float) -> dict[str, float]:
    """`item_count` is the number of rows or tokens after the warm-up.

    The timed steps are charged for the reference batches of their own rows, and the warm-up for the others.
    """
    warmup_batches = round(len(timings.reference_seconds) * warmup_steps / len(timings.step_seconds))
    warmup_seconds = sum(timings.step_seconds[:warmup_steps]) + sum(timings.reference_seconds[:warmup_batches])
    timed_seconds = sum(timings.step_seconds[warmup_steps:]) + sum(timings.reference_seconds[warmup_batches:])
    return {
        "rate": item_count / timed_seconds,
        "seconds": timed_seconds,
        "warmup_seconds": warmup_seconds,
        "ready_at": timings.last_step_end - timed_seconds - warmup_seconds,
    }
