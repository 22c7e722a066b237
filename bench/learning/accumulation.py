"""Gradient accumulation: one SFT run under several splits, against the common mean of micro-batch means.

python -m bench.learning.accumulation DATA
"""

from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from torch import Tensor

import train_sft
from batch import Batch, answer_logps
from bench.commands import INSTRUCT_MODEL, format_flags, make_parser
from bench.learning.training import Curves, get_values, group_by_metric, run_training
from model import Transformer
from run.curves import Curve, draw_panels, read_curves

FULL_BATCH = "full batch"
# Name -> world size and micro_batch_tokens.
SPLITS = {FULL_BATCH: (1, 10**5), "256 tokens": (1, 256), "one row": (1, 1), "2 ranks, 256 tokens": (2, 256)}


def compute_micro_batch_mean(model: Transformer, batch: Batch) -> dict[str, Tensor]:
    return {"loss": -answer_logps(model, batch).sum() / batch.lengths.sum()}


def run_mean_of_means(output_directory: Path, settings: dict[str, Any]) -> Curves:
    """The mistake: each micro-batch, here one row, is divided by its own target count, and the step by its rows."""
    if not (output_directory / "final").exists():
        with patch.multiple(train_sft, objective=compute_micro_batch_mean, count_targets=len):
            train_sft.main(format_flags(settings | {"out_dir": output_directory, "micro_batch_tokens": 1}))
    return read_curves(output_directory)


def compute_max_relative_error(actual: Curve, expected: Curve) -> float:
    return np.abs(np.divide(get_values(actual), get_values(expected)) - 1).max()


def main() -> None:
    args = make_parser(__doc__, "accumulation").parse_args()
    settings = {
        "model": INSTRUCT_MODEL,
        "data": args.data / "short_train.jsonl",
        "dtype": "float32",
        "batch_size": 6,
        "max_steps": 10,
        "lr": 1e-4,
    }
    runs = {}
    for name, (world_size, tokens) in SPLITS.items():
        output_directory = args.out / f"{world_size}x{tokens}"
        runs[name] = run_training("sft", output_directory, world_size=world_size, micro_batch_tokens=tokens, **settings)
    runs["mean of means"] = run_mean_of_means(args.out / "means", settings)

    print("\n| Split | Max relative error against the full batch: loss | grad_norm |\n|---|---|---|")
    for name, curves in runs.items():
        if name != FULL_BATCH:
            loss_error = compute_max_relative_error(curves["loss"], runs[FULL_BATCH]["loss"])
            grad_norm_error = compute_max_relative_error(curves["grad_norm"], runs[FULL_BATCH]["grad_norm"])
            print(f"| {name} | {loss_error:.1e} | {grad_norm_error:.1e} |")
    draw_panels(group_by_metric(runs, ("loss", "grad_norm")), args.out / "accumulation.png")


if __name__ == "__main__":
    main()
