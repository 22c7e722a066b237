"""Training with TRL on the same tokens as nanoalign, and reading its curves."""

from pathlib import Path
from typing import Any

import datasets
import transformers

from bench.learning.training import Curves
from bench.rows import JsonRow, read_jsonl, write_jsonl
from bench.speed.trl_trainer import get_trainer_arguments
from bench.speed.workload import Baseline, Job, Task, Workload
from run.curves import read_curves


def render_as_text(rows: list[JsonRow], model: str) -> list[JsonRow]:
    """Given messages, TRL would also train on the newline after a completion. Given text, the labels are the same."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    text_rows = []
    for row in rows:
        text_row = {column: messages[0]["content"].strip() for column, messages in row.items()}
        text_row["prompt"] = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, tokenize=False)
        text_rows.append(text_row)
    return text_rows


def run_trl_training(
    task: Task,
    output_directory: Path,
    *,
    model: str,
    data: Path,
    eval_data: Path,
    batch_size: int,
    lr: float,
    eval_every: int = 0,
) -> Curves:
    """The curves under nanoalign's metric names. With `eval_every=0`, only the trained model is evaluated."""
    metrics_path = output_directory / "metrics.jsonl"
    if metrics_path.exists():
        return read_curves(output_directory)

    config: dict[str, Any] = {"learning_rate": lr, "logging_steps": 1}
    if eval_every:
        config |= {"eval_strategy": "steps", "eval_steps": eval_every, "eval_on_start": True}
    baseline = Baseline(micro_batch_size=batch_size, trainer_config=config)
    workload = Workload(task=task, dataset=data.stem, batch_size=batch_size, model=model, baseline=baseline)
    job = Job("baseline", workload, output_directory)
    write_jsonl(job.data_path, read_jsonl(data))
    trainer_class, arguments = get_trainer_arguments(job)
    trainer = trainer_class(**arguments, eval_dataset=datasets.Dataset.from_list(read_jsonl(eval_data)))
    trainer.train()
    if not eval_every:
        trainer.evaluate()

    lines = []
    for entry in trainer.state.log_history:
        if "loss" in entry or "eval_loss" in entry:
            lines.append({name.replace("eval_", "eval/"): value for name, value in entry.items()})
    write_jsonl(metrics_path, lines)
    return read_curves(output_directory)
