"""A task with a verifiable reward: sums of two-digit numbers. For GRPO and online DPO."""

import re
from pathlib import Path

model = "HuggingFaceTB/SmolLM2-135M-Instruct"
data = Path(__file__).parents[1] / "sample" / "sums.jsonl"
eval_fraction = 0.25
batch_size = 4
num_samples = 8
max_new_tokens = 16
max_steps = 30
lr = 3e-5


def reward(prompts: list[list[dict]], completions: list[str], rows: list[dict]) -> list[float]:
    """1 if the last number in a completion equals its row's `answer` column, else 0."""
    scores = []
    for completion, row in zip(completions, rows, strict=True):
        numbers = re.findall(r"\d+", completion)
        is_correct = bool(numbers) and numbers[-1] == row["answer"]
        scores.append(float(is_correct))
    return scores
