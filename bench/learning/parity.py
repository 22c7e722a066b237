"""DPO in nanoalign and in TRL, on the same rows with the same settings. A seed decides the order of the rows.

python -m bench.learning.parity DATA
"""

from typing import Any

import numpy as np

from bench.commands import INSTRUCT_MODEL, make_parser
from bench.learning.training import Curves, get_values, group_by_metric, run_training
from bench.learning.trl_training import render_as_text, run_trl_training
from bench.rows import read_jsonl, write_jsonl
from run.curves import draw_panels

PLOTTED_METRICS = ("loss", "grad_norm", "rewards/margins")


def format_final_values(runs: list[Curves], metric: str) -> str:
    return ", ".join(f"{get_values(curves[metric])[-1]:.3f}" for curves in runs)


def print_comparison(nanoalign_runs: list[Curves], trl_runs: list[Curves]) -> None:
    print("\n| Library | Held-out accuracy, by seed | Held-out loss, by seed |\n|---|---|---|")
    for library, runs in (("nanoalign", nanoalign_runs), ("TRL", trl_runs)):
        accuracies = format_final_values(runs, "eval/rewards/accuracies")
        print(f"| {library} | {accuracies} | {format_final_values(runs, 'eval/loss')} |")
    nanoalign_losses = np.array([get_values(curves["loss"]) for curves in nanoalign_runs])  # [seeds, steps]
    trl_losses = np.array([get_values(curves["loss"]) for curves in trl_runs])
    library_gap = np.abs(nanoalign_losses - trl_losses).mean()
    seed_gap = np.abs(trl_losses - np.roll(trl_losses, 1, axis=0)).mean()
    print(f"A step's loss differs by {library_gap:.4f} between the libraries, and by {seed_gap:.4f} between seeds.")


def main() -> None:
    parser = make_parser(__doc__, "parity")
    parser.add_argument("--model", default=INSTRUCT_MODEL)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=64)
    parser.add_argument("--batch_size", type=int, default=16)
    parser.add_argument("--lr", type=float, default=2e-5)
    args = parser.parse_args()
    row_count = args.steps * args.batch_size
    train_rows = render_as_text(read_jsonl(args.data / "short_train.jsonl")[:row_count], args.model)
    eval_rows = render_as_text(read_jsonl(args.data / "short_eval.jsonl")[:row_count], args.model)

    nanoalign_runs = []
    trl_runs = []
    for seed in args.seeds:
        directory = args.out / f"seed{seed}"
        order = np.random.default_rng(seed).permutation(row_count)
        settings: dict[str, Any] = {
            "model": args.model,
            "data": write_jsonl(directory / "rows.jsonl", [train_rows[index] for index in order]),
            "eval_data": write_jsonl(directory / "held_out.jsonl", eval_rows),
            "batch_size": args.batch_size,
            "lr": args.lr,
        }
        nanoalign_settings: dict[str, Any] = settings | {"chat_template": "none", "shuffle": False, "show_samples": 0}
        nanoalign_runs.append(run_training("dpo", directory / "nanoalign", **nanoalign_settings))
        trl_runs.append(run_trl_training("dpo", directory / "trl", **settings))

    print_comparison(nanoalign_runs, trl_runs)
    plotted_runs = {"nanoalign": nanoalign_runs[0], "TRL": trl_runs[0], "TRL, another seed": trl_runs[-1]}
    draw_panels(group_by_metric(plotted_runs, PLOTTED_METRICS), args.out / "parity.png")


if __name__ == "__main__":
    main()
