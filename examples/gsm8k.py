"""A new reward: 1 if the last number in a completion is GSM8K's final answer. For GRPO and online DPO.

python train_grpo.py examples/gsm8k.py                            # from the Hub, with `pip install datasets`
python train_online_dpo.py examples/gsm8k.py --data=gsm8k.jsonl
"""

import re
from decimal import Decimal

model = "HuggingFaceTB/SmolLM2-360M-Instruct"
data = "openai/gsm8k@main"
num_samples = 8  # correct completions are rare at first, and a group with none gives no gradient
max_new_tokens = 256
lr = 1e-5

# A minus sign directly after a digit is a subtraction, and a comma counts only as a thousands separator.
_NUMBER_PATTERN = re.compile(r"(?<![\d)])-?(?:\d+(?:,\d{3}(?!\d))*(?:\.\d+)?|\.\d+)")


def parse_last_number(text: str) -> Decimal | None:
    numbers = _NUMBER_PATTERN.findall(text.replace("$", ""))
    if not numbers:
        return None
    return Decimal(numbers[-1].replace(",", ""))


def reward(prompts: list[list[dict]], completions: list[str], rows: list[dict]) -> list[float]:
    """The solution, which ends in `#### 72`, is the row's `answer` column or its last message."""
    scores = []
    for completion, row in zip(completions, rows, strict=True):
        solution = row["answer"] if "answer" in row else row["messages"][-1]["content"]
        expected = parse_last_number(solution)
        is_correct = expected is not None and parse_last_number(completion) == expected
        scores.append(float(is_correct))
    return scores
