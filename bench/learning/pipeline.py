"""The full pipeline on real data: SFT from a base model, then DPO and a reward model, then online DPO.

python -m bench.learning.pipeline DATA
python -m bench.learning.pipeline DATA --pairs 5000 --out out/larger
"""

import math
from pathlib import Path
from typing import Any

import numpy as np

from bench.commands import BASE_MODEL, make_parser
from bench.learning.training import Curves, get_values, run_training
from bench.models import load_frozen_model
from bench.rows import JsonRow, read_jsonl, write_jsonl
from data import load_chat, prepare_dataset
from files import read_json, write_json
from ops import distributed
from packing import in_batches
from reward import Scoring
from rollout import Environment
from run.curves import Curve, draw_panels

SAMPLING: dict[str, Any] = {"max_new_tokens": 64, "temperature": 0.7}
Z_95 = 1.96
SMOOTHING_STEPS = 8

Samples = dict[str, list[float]]  # "score", "length" and "has_eos" of one completion for each prompt


def run_stages(train_rows: list[JsonRow], pair_count: int, output_directory: Path) -> dict[str, Curves]:
    """`output_directory` must hold held_out.jsonl and prompts.jsonl."""
    pairs = write_jsonl(output_directory / "pairs.jsonl", train_rows[:pair_count])
    dialogues = write_jsonl(output_directory / "dialogues.jsonl", train_rows[-pair_count // 2 :])
    held_out = output_directory / "held_out.jsonl"
    runs = {}
    runs["SFT"] = run_training(
        "sft",
        output_directory / "sft",
        model=BASE_MODEL,
        data=dialogues,  # SFT trains on a pair's chosen completion
        eval_data=output_directory / "prompts.jsonl",
        lr=3e-4,
        batch_size=8,
    )
    after_sft: dict[str, Any] = {"model": output_directory / "sft" / "final", "data": pairs, "warmup_steps": 5}
    runs["reward model"] = run_training("reward", output_directory / "reward", eval_data=held_out, lr=1e-4, **after_sft)
    runs["DPO"] = run_training("dpo", output_directory / "dpo", eval_data=held_out, lr=2e-5, **after_sft)
    runs["online DPO"] = run_training(
        "online_dpo",
        output_directory / "online_dpo",
        reward=output_directory / "reward" / "final",
        episodes=pair_count // 4,
        batch_size=8,
        lr=3e-5,
        missing_eos_penalty=1.0,  # the labels prefer longer completions, so without it the policy stops emitting EOS
        **after_sft,
        **SAMPLING,
    )
    return runs


def sample_and_score(model: str, prompts_path: Path, reward_model: Path) -> Samples:
    cfg, policy = load_frozen_model(Scoring(model=model, reward=str(reward_model), **SAMPLING))
    chat = load_chat(cfg)
    dataset = prepare_dataset(str(prompts_path), cfg, chat, "prompts")
    groups = Environment(cfg, chat, False).rollout(policy, dataset, range(len(dataset)), 0, 1)
    return {
        "score": [float(group.scores[0]) for group in groups],
        "length": [int(group.answers[0].is_target.sum()) for group in groups],
        "has_eos": [bool(group.has_eos[0]) for group in groups],
    }


def collect_samples(output_directory: Path) -> dict[str, Samples]:
    """Each stage's samples, cached in samples.json."""
    distributed.init_distributed()
    models = {"base": BASE_MODEL}
    for name in ("sft", "dpo", "online_dpo"):
        models[name] = str(output_directory / name / "final")
    path = output_directory / "samples.json"
    samples = read_json(path)
    for name, model in models.items():
        if name not in samples:
            reward_model = output_directory / "reward" / "final"
            samples[name] = sample_and_score(model, output_directory / "prompts.jsonl", reward_model)
            write_json(path, samples)
    return samples


def format_proportion(proportion: float, count: int) -> str:
    return f"{proportion:.1%} ± {Z_95 * math.sqrt(proportion * (1 - proportion) / count):.1%}"


def compute_wins(values: Any, baseline_values: Any) -> np.ndarray:
    """1 where the value is greater than the baseline's, 0.5 where they are equal, and otherwise 0."""
    return (np.sign(np.subtract(values, baseline_values)) + 1) / 2


def format_win_rates(samples: Samples, baseline: Samples) -> str:
    """The win rate, and the win rate at equal length: the intercept of a regression on relative length difference."""
    wins = compute_wins(samples["score"], baseline["score"])
    length_difference = np.subtract(samples["length"], baseline["length"])
    win_rate = format_proportion(wins.mean(), len(wins))
    if not length_difference.any():  # every completion reached max_new_tokens, so there is no slope to fit
        return f"{win_rate} | {win_rate}"
    relative_difference = length_difference / np.add(samples["length"], baseline["length"])
    (_, intercept), covariance = np.polyfit(relative_difference, wins, 1, cov=True)
    margin = Z_95 * math.sqrt(covariance[1, 1])
    return f"{win_rate} | {intercept:.1%} ± {margin:.1%}"


def print_accuracies(runs: dict[str, Curves], eval_rows: list[JsonRow]) -> None:
    losses = get_values(runs["SFT"]["eval/loss"])
    print(f"\nSFT, held-out loss: {losses[0]:.3f} before, {losses[-1]:.3f} after")
    chosen_lengths = [len(row["chosen"][0]["content"]) for row in eval_rows]
    rejected_lengths = [len(row["rejected"][0]["content"]) for row in eval_rows]
    accuracies = {
        "the longer completion": compute_wins(chosen_lengths, rejected_lengths).mean(),
        "DPO": get_values(runs["DPO"]["eval/rewards/accuracies"])[-1],
        "the reward model": get_values(runs["reward model"]["eval/accuracy"])[-1],
    }
    for name, accuracy in accuracies.items():
        print(f"held-out accuracy of {name}: {format_proportion(accuracy, len(eval_rows))}")


def print_win_rates(samples_by_model: dict[str, Samples]) -> None:
    print("\n| Model | Mean tokens | Ends with EOS | Wins over SFT | At equal length |\n|---|---|---|---|---|")
    for name, samples in samples_by_model.items():
        win_rates = " | " if name == "sft" else format_win_rates(samples, samples_by_model["sft"])
        print(f"| {name} | {np.mean(samples['length']):.0f} | {np.mean(samples['has_eos']):.0%} | {win_rates} |")


def smooth_curve(curve: Curve) -> Curve:
    return [tuple(np.mean(points, axis=0)) for points in in_batches(curve, SMOOTHING_STEPS)]


def draw_stages(runs: dict[str, Curves], path: Path) -> None:
    panels = {
        "SFT loss": {"SFT": smooth_curve(runs["SFT"]["loss"])},
        "preference loss": {name: smooth_curve(runs[name]["loss"]) for name in runs if name != "SFT"},
        "reward of the samples": {"online DPO": smooth_curve(runs["online DPO"]["objective/scores"])},
    }
    draw_panels(panels, path, f"step (means of {SMOOTHING_STEPS})")


def main() -> None:
    parser = make_parser(__doc__, "pipeline")
    parser.add_argument("--pairs", type=int, default=1024, help="training pairs; every other size is derived from it")
    args = parser.parse_args()
    eval_rows = read_jsonl(args.data / "short_eval.jsonl")[: args.pairs // 2]
    write_jsonl(args.out / "held_out.jsonl", eval_rows)
    write_jsonl(args.out / "prompts.jsonl", eval_rows[: args.pairs // 5])
    runs = run_stages(read_jsonl(args.data / "short_train.jsonl"), args.pairs, args.out)
    samples = collect_samples(args.out)
    print_accuracies(runs, eval_rows)
    print_win_rates(samples)
    draw_stages(runs, args.out / "pipeline.png")


if __name__ == "__main__":
    main()
