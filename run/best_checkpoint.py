"""`keep_best`: keep the weights with the best held-out metric, if they are better than the starting model."""

from pathlib import Path
from typing import Any

from engine import Metrics
from errors import UserError
from ops import distributed
from run.checkpoint import Checkpoints, list_checkpoints, read_state


class BestCheckpoint:
    def __init__(self, checkpoints: Checkpoints, keep_best: str) -> None:
        self.checkpoints = checkpoints
        self.metric = keep_best.removeprefix("-").removeprefix("eval/")
        self.is_minimized = keep_best.startswith("-") or "loss" in self.metric

    def check_metric_exists(self, metrics: Metrics) -> None:
        if self.metric not in metrics:
            raise UserError(f"keep_best: there is no held-out metric {self.metric}. There are: {', '.join(metrics)}.")

    def read_best(self) -> tuple[Path, float] | None:
        """Return the best checkpoint's path and value, unless there is none for this metric."""
        for path in reversed(list_checkpoints(self.checkpoints.directory, "best_")):
            state = read_state(path)
            if state["metric"] == self.metric:
                return path, state["value"]
        return None

    def is_better(self, value: float, baseline: float) -> bool:
        if self.is_minimized:
            return value < baseline
        return value > baseline

    def update(self, state: dict[str, Any], metrics: Metrics, initial_metrics: Metrics) -> None:
        """Save the current weights if `metrics` beat both the starting model's and the best checkpoint's."""
        if self.metric not in metrics:  # a resume set keep_best after the last evaluation
            return
        value = metrics[self.metric]
        baselines = []
        if self.metric in initial_metrics:  # absent if evaluation was turned on by a resume
            baselines.append(initial_metrics[self.metric])
        best = distributed.run_on_rank0(self.read_best)
        if best:
            baselines.append(best[1])
        if all(self.is_better(value, baseline) for baseline in baselines):
            self.checkpoints.save_best(state | {"metric": self.metric, "value": value})

    def describe(self) -> str:
        best = self.read_best()
        if not best:
            return f"no evaluation had a better held-out {self.metric} than the starting model"
        path, value = best
        return f"the best held-out {self.metric} was {value:.3f}: python export.py {path} exported"
