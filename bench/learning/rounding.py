"""How much of a short run's update survives bf16: in its log, and in final/ as transformers serves it.

python -m bench.learning.rounding DATA
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from bench.commands import INSTRUCT_MODEL, make_parser
from bench.learning.training import get_change, get_values, run_training
from bench.learning.trl_training import render_as_text, run_trl_training
from bench.rows import JsonRow, read_jsonl, split_last_message, write_jsonl
from bench.speed.workload import Task
from formats.messages import make_message
from run.curves import Curve, draw_panels

BATCH_SIZE = 4
EVAL_ROW_COUNT = 32
GSM8K_ROW_COUNT = 200
BETA = 0.1
STEP_COUNTS = {"sft": 16, "dpo": 40}
DEFAULT_LEARNING_RATES = {"sft": 2e-5, "dpo": 1e-6}
METRICS = {"sft": "eval/loss", "dpo": "eval/rewards/margins"}


@dataclass
class Experiment:
    name: str
    task: Task
    lora_rank: int = 0
    starts_from: str = ""  # the experiment whose final/ is the starting model; default: the Hub model
    compares_trl: bool = False


EXPERIMENTS = [
    Experiment("sft_full", "sft", compares_trl=True),
    Experiment("dpo_full", "dpo", compares_trl=True),
    Experiment("sft_lora", "sft", lora_rank=16),
    Experiment("dpo_lora", "dpo", lora_rank=16),
    Experiment("dpo_after_sft", "dpo", starts_from="sft_full"),
]


def write_datasets(data_directory: Path, output_directory: Path) -> dict[str, dict[str, Any]]:
    """For each task, the settings that both libraries share."""
    dialogues = [split_last_message(row) for row in read_jsonl(data_directory / "sft_train.jsonl")[:GSM8K_ROW_COUNT]]
    pairs = [
        {
            "prompt": [make_message("user", row["prompt"])],
            "chosen": [make_message("assistant", row["chosen"])],
            "rejected": [make_message("assistant", row["rejected"])],
        }
        for row in read_jsonl(Path("sample/concise.jsonl"))
    ]
    settings = {}
    for task, message_rows in (("sft", dialogues), ("dpo", pairs)):
        rows = render_as_text(message_rows, INSTRUCT_MODEL)
        settings[task] = {
            "data": write_jsonl(output_directory / f"{task}.jsonl", rows[: STEP_COUNTS[task] * BATCH_SIZE]),
            "eval_data": write_jsonl(output_directory / f"{task}_held_out.jsonl", rows[-EVAL_ROW_COUNT:]),
            "batch_size": BATCH_SIZE,
            "eval_every": STEP_COUNTS[task] // 4,
        }
    return settings


@torch.no_grad()
def evaluate_served_model(model_path: Path | str, rows: list[JsonRow], task: Task) -> float:
    """With transformers in bf16: the SFT loss, or beta x (chosen - rejected log-prob), whose change is the margin."""
    model = transformers.AutoModelForCausalLM.from_pretrained(model_path, dtype=torch.bfloat16)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_path)

    def compute_logps(row: JsonRow, column: str) -> torch.Tensor:
        ids = tokenizer(row["prompt"] + row[column] + tokenizer.eos_token, return_tensors="pt").input_ids
        logps = model(ids).logits[0, :-1].float().log_softmax(-1).gather(1, ids[0, 1:, None])
        prompt_length = len(tokenizer(row["prompt"]).input_ids)
        return logps[prompt_length - 1 :, 0]

    if task == "sft":
        return -torch.cat([compute_logps(row, "completion") for row in rows]).mean().item()
    gaps = [compute_logps(row, "chosen").sum() - compute_logps(row, "rejected").sum() for row in rows]
    return BETA * float(np.mean(gaps))


def run_experiment(
    experiment: Experiment, shared_settings: dict[str, Any], output_directory: Path
) -> tuple[list[str], dict[str, Curve]]:
    """The experiment's table rows, and its curves: fp32, bf16 on one rank, and perhaps TRL's."""
    task = experiment.task
    settings: dict[str, Any] = shared_settings | {"lora_rank": experiment.lora_rank}
    settings |= {"chat_template": "none", "shuffle": False, "show_samples": 0}

    def get_starting_model(variant: str) -> Path | str:
        if experiment.starts_from:
            return output_directory / f"{experiment.starts_from}_{variant}" / "final"
        return INSTRUCT_MODEL

    def run_variant(variant: str, **variant_settings: Any) -> Curve:
        directory = output_directory / f"{experiment.name}_{variant}"
        curves = run_training(task, directory, model=get_starting_model(variant), **settings, **variant_settings)
        return curves[METRICS[task]]

    expected = run_variant("fp32", dtype="float32")
    expected_change = get_change(expected)
    curves = {"fp32": expected}
    eval_rows = read_jsonl(settings["eval_data"])
    table = []
    for world_size in (1, 2):
        variant = str(world_size)
        actual = run_variant(variant, dtype="bfloat16", world_size=world_size)
        curves.setdefault("nanoalign, bf16", actual)
        max_error = np.abs(np.subtract(get_values(actual), get_values(expected))).max()
        before = evaluate_served_model(get_starting_model(variant), eval_rows, task)
        after = evaluate_served_model(output_directory / f"{experiment.name}_{variant}" / "final", eval_rows, task)
        table.append(
            f"| {experiment.name} | {world_size} | {expected_change:+.3f} | {get_change(actual) / expected_change:.0%} "
            f"| {max_error / abs(expected_change):.1%} | {(after - before) / expected_change:.0%} |"
        )
    if experiment.compares_trl:
        lr = DEFAULT_LEARNING_RATES[task]
        trl_run = run_trl_training(
            task, output_directory / f"{task}_trl", model=INSTRUCT_MODEL, lr=lr, **shared_settings
        )
        curves["TRL, bf16"] = trl_run[METRICS[task]]
        trl_change = get_values(curves["TRL, bf16"])[-1] - get_values(expected)[0]
        table.append(f"| {experiment.name}, TRL | 1 | | {trl_change / expected_change:.0%} | | |")
    return table, curves


def main() -> None:
    args = make_parser(__doc__, "rounding").parse_args()
    settings_by_task = write_datasets(args.data, args.out)
    table = ["| Run | Ranks | Change in fp32 | Logged in bf16 | Max error | Served as bf16 |", "|---" * 6 + "|"]
    panels = {}
    for experiment in EXPERIMENTS:
        table_rows, curves = run_experiment(experiment, settings_by_task[experiment.task], args.out)
        table.extend(table_rows)
        if experiment.compares_trl:
            panels[f"{experiment.task.upper()}: {METRICS[experiment.task]}"] = curves
    print("\n".join(table))
    draw_panels(panels, args.out / "rounding.png")


if __name__ == "__main__":
    main()
