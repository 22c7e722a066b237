"""Rewards that both sides can call: nanoalign passes `rows`, and TRL passes each column by keyword."""

import zlib
from typing import Any

from examples import gsm8k


def get_text(completion: Any) -> str:
    """For conversational data, TRL passes a completion as a list of messages."""
    if isinstance(completion, str):
        return completion
    return completion[-1]["content"]


def hash_reward(prompts: list[Any], completions: list[Any], rows: Any = None, **columns: Any) -> list[float]:
    """Costs nothing and almost never ties, so that both sides train on every sample."""
    return [float(zlib.crc32(get_text(completion).encode()) % 10007) for completion in completions]


def gsm8k_reward(prompts: list[Any], completions: list[Any], rows: Any = None, **columns: Any) -> list[float]:
    """1 if the completion's last number is the final answer in the `answer` column."""
    if rows is None:
        rows = [{"answer": answer} for answer in columns["answer"]]
    return gsm8k.reward(prompts, [get_text(completion) for completion in completions], rows)
