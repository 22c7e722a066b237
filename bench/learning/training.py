"""Running a training script as a user would, and reading its curves."""

import subprocess
from pathlib import Path
from typing import Any

from bench.commands import format_flags, get_python_command
from run.curves import Curve, read_curves

Curves = dict[str, Curve]  # by metric


def run_training(script: str, output_directory: Path, *configs: str, world_size: int = 1, **settings: Any) -> Curves:
    """The curves of train_<script>.py with these settings. A finished run in `output_directory` is reused."""
    if not (output_directory / "final").exists():
        flags = format_flags(settings | {"out_dir": output_directory})
        subprocess.run([*get_python_command(world_size), f"train_{script}.py", *configs, *flags], check=True)
    return read_curves(output_directory)


def get_values(curve: Curve) -> list[float]:
    return [value for _, value in curve]


def get_change(curve: Curve) -> float:
    values = get_values(curve)
    return values[-1] - values[0]


def group_by_metric(runs: dict[str, Curves], metrics: tuple[str, ...]) -> dict[str, dict[str, Curve]]:
    """The panels for `draw_panels`: one for each metric, with a curve for each run."""
    panels = {}
    for metric in metrics:
        panels[metric] = {name: curves[metric] for name, curves in runs.items()}
    return panels
