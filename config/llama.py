"""A small Llama on the sample that ships with the code: it learns to answer in one sentence. For every script."""

import re
from pathlib import Path

model = "HuggingFaceTB/SmolLM2-135M-Instruct"
data = Path(__file__).parents[1] / "sample" / "concise.jsonl"
eval_fraction = 0.12
max_new_tokens = 64


def word_overlap(prompts: list[list[dict]], completions: list[str], rows: list[dict]) -> list[float]:
    """The F1 score between the words of each completion and those of its row's `chosen` column."""
    scores = []
    for completion, row in zip(completions, rows, strict=True):
        completion_words = re.findall(r"\w+", completion.lower())
        chosen_words = re.findall(r"\w+", row["chosen"].lower())
        common_words = set(completion_words) & set(chosen_words)
        scores.append(2 * len(common_words) / (len(completion_words) + len(chosen_words)))
    return scores


# A run of a dozen steps needs higher learning rates than a long one, in bf16 as in fp32.
sft = {"lr": 1e-4}
dpo = {"lr": 5e-5, "sft_weight": 1.0}  # the SFT term makes the chosen style likely, and not only preferred
reward_model = {"lr": 1e-4}
online_dpo = {"lr": 1e-4, "reward": word_overlap, "missing_eos_penalty": 0.1, "num_samples": 4, "temperature": 0.7}
grpo = online_dpo | {"lr": 3e-5, "batch_size": 8, "max_steps": 12}
