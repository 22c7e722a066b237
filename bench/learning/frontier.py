"""Reward against KL on the sentiment task, offline and online, as in the DPO paper's first experiment.

python -m bench.learning.frontier

Offline DPO here is one rollout that holds the entire run, so every pair is sampled from the starting model. Both
methods see as many pairs, labelled by the same classifier, and are evaluated by the same code.
"""

from typing import Any

from bench.commands import make_parser
from bench.learning.training import get_values, run_training
from run.curves import Curve, draw_panels

BETAS = (0.05, 0.2, 1.0)
STEP_COUNT = 32
BATCH_SIZE = 8
ROLLOUT_BATCHES = {"offline": STEP_COUNT, "online": 1}
SETTINGS: dict[str, Any] = {
    "data": ["sample/reviews.jsonl"] * 2,  # a rollout ends with its epoch, which must hold the entire run
    "episodes": STEP_COUNT * BATCH_SIZE,
    "batch_size": BATCH_SIZE,
    "top_k": 0,  # truncated sampling would bias the KL estimate
    "max_new_tokens": 24,
    "lr": 2e-4,
    "lr_schedule": "constant",
    "eval_every": STEP_COUNT // 4,
    "show_samples": 0,
}


def main() -> None:
    args = make_parser(__doc__, "frontier", requires_data=False).parse_args()
    panels: dict[str, dict[str, Curve]] = {}
    table = ["| beta | Method | P(positive) | KL |", "|---|---|---|---|"]
    for beta in BETAS:
        panel = {}
        for method, rollout_batches in ROLLOUT_BATCHES.items():
            settings: dict[str, Any] = SETTINGS | {"beta": beta, "rollout_batches": rollout_batches}
            curves = run_training("online_dpo", args.out / f"{method}_{beta}", "config/sentiment.py", **settings)
            kls = get_values(curves["eval/objective/kl"])
            scores = get_values(curves["eval/objective/scores"])
            panel[method] = list(zip(kls, scores, strict=True))
            table.append(f"| {beta} | {method} | {scores[-1]:.2f} | {kls[-1]:.1f} |")
        panels[f"P(positive), beta = {beta}"] = panel
    print("\n".join(table))
    draw_panels(panels, args.out / "frontier.png", "KL from the starting model")


if __name__ == "__main__":
    main()
