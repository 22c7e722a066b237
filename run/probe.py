"""Probe a model on a few rows, to compare it before and after training."""

import textwrap
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from batch import answer_logps, answer_scores
from configurator import Config
from data import Dataset
from engine import attach
from formats.chat import ChatRenderer
from inference.engine import sample
from inference.sequence import Request
from model import Transformer
from packing import Row, Tokens

PROBE_ROW_COUNT = 6
DOCUMENT_PROMPT_TOKENS = 8

Sample = dict[str, Any]  # "prompt", "answer" and optionally "score", as in samples.jsonl


@dataclass
class Probe:
    greedy_samples: list[Sample]
    displayed_samples: list[Sample]  # the script's evaluation may supply others than the greedy ones
    sequence_scores: list[list[float]]  # [rows][sequences]: the log-prob per token, or a reward model's score
    initial_completions: list[list[int]] = field(default_factory=list)  # scored where the data has only prompts


def probe_model(cfg: Config, model: Transformer, chat: ChatRenderer, data: Dataset, initial: Probe | None) -> Probe:
    """`initial` is the probe of the starting model, or None if this is that probe."""
    if model.arch.scalar_head:
        return probe_reward_model(cfg, model, chat, data)
    sample_rows = take_first_rows(data, cfg.show_samples)
    samples, completions = sample_greedily(cfg, model, chat, sample_rows)

    rows = take_first_rows(data, PROBE_ROW_COUNT)
    initial_completions: list[list[int]] = []
    if cfg.rows == "prompts":  # the data has no completions to score
        initial_completions = initial.initial_completions if initial else completions
        rows = [append_completion(row, ids) for row, ids in zip(rows, initial_completions, strict=False)]
    return Probe(samples, samples, compute_mean_logps(cfg, model, rows), initial_completions)


def probe_reward_model(cfg: Config, model: Transformer, chat: ChatRenderer, data: Dataset) -> Probe:
    rows = take_first_rows(data, cfg.show_samples + PROBE_ROW_COUNT)
    attach(cfg, model, "score", answer_scores, rows)
    samples = []
    for row in rows[: cfg.show_samples]:
        lines = []
        for score, (ids, loss_mask) in zip(row.values["score"], row.answers, strict=True):
            lines.append(f"[{score:+.2f}] {textwrap.shorten(chat.tokenizer.decode(ids[loss_mask]), 100)}")
        samples.append({"prompt": get_last_user_message(row), "answer": "\n".join(lines)})
    scores = [list(map(float, row.values["score"])) for row in rows[:PROBE_ROW_COUNT]]
    return Probe(samples, samples, scores)


def take_first_rows(data: Dataset, count: int) -> list[Row]:
    return data.take(range(min(count, len(data))))


def sample_greedily(
    cfg: Config, model: Transformer, chat: ChatRenderer, rows: list[Row]
) -> tuple[list[Sample], list[list[int]]]:
    """Return a sample for each row, and its completion's token ids."""
    if not rows:
        return [], []
    requests = [Request(get_last_prompt_ids(row), ()) for row in rows]
    completions = sample(cfg.replace(temperature=0.0), model, requests, chat.stop_ids)
    samples = []
    for row, request, ids in zip(rows, requests, completions, strict=True):
        prompt = get_last_user_message(row) or chat.tokenizer.decode(request.prompt)
        samples.append({"prompt": prompt, "answer": chat.tokenizer.decode(ids)})
    return samples, [ids.tolist() for ids in completions]


def get_last_user_message(row: Row) -> str:
    for message in reversed(row.record["prompt"]):
        if message["role"] == "user":
            return message["content"]
    return ""


def get_last_prompt_ids(row: Row) -> np.ndarray:
    """Return the ids before the row's last completion or, for a document, its first few ids."""
    ids, loss_mask = row.answers[0]
    completion_starts = np.flatnonzero(loss_mask[1:] & ~loss_mask[:-1]) + 1
    if not len(completion_starts):
        return ids
    length = int(completion_starts[-1])
    if not row.record["prompt"]:
        length = max(length, min(DOCUMENT_PROMPT_TOKENS, len(ids) - 1))
    return ids[:length]


def append_completion(row: Row, completion_ids: list[int]) -> Row:
    ids = np.append(row.prompt_ids, completion_ids).astype(np.int32)
    loss_mask = np.arange(len(ids)) >= len(row.prompt_ids)
    return Row(row.index, [Tokens(ids, loss_mask)], row.values, row.record)


def compute_mean_logps(cfg: Config, model: Transformer, rows: list[Row]) -> list[list[float]]:
    """Return each sequence's log-prob per target token, as [rows][sequences]."""
    if not rows:
        return []
    attach(cfg, model, "logp", answer_logps, rows)
    mean_logps = []
    for row in rows:
        sequences = zip(row.values["logp"], row.answers, strict=True)
        mean_logps.append([float(logp / loss_mask.sum()) for logp, (_, loss_mask) in sequences])
    return mean_logps
