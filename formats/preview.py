"""Format sequences and their statistics for the terminal, for `python data.py`."""

import itertools
import sys

import numpy as np

from errors import escape_control_characters
from packing import Row, Tokens, count_tree_tokens
from pretrained.tokenizer import Tokenizer

MAX_SEGMENT_CHARACTERS = 700
HISTOGRAM_BINS = 10
HISTOGRAM_WIDTH = 40


def format_row(row: Row, tokenizer: Tokenizer) -> str:
    labels = [", chosen", ", rejected"] if len(row.answers) == 2 else [""]
    location = escape_control_characters(row.record["where"])
    sections = []
    for label, sequence in zip(labels, row.answers, strict=True):
        sections.append(f"\n--- {location}{label}\n{highlight_targets(sequence, tokenizer)}")
    return "\n".join(sections)


def highlight_targets(sequence: Tokens, tokenizer: Tokenizer) -> str:
    """Decode `sequence` with its target tokens in green on a terminal, and in double brackets elsewhere."""
    target_format = "\033[32m{}\033[0m" if sys.stdout.isatty() else "⟦{}⟧"
    boundaries = np.flatnonzero(np.diff(sequence.is_target)) + 1
    segments = []
    for start, end in itertools.pairwise([0, *boundaries, len(sequence.ids)]):
        text = escape_control_characters(tokenizer.decode(sequence.ids[start:end], keep_special_tokens=True))
        if len(text) >= MAX_SEGMENT_CHARACTERS:
            text = f"{text[:300]} … {text[-300:]}"
        if sequence.is_target[start]:
            text = target_format.format(text)
        segments.append(text)
    return "".join(segments)


def format_length_histogram(lengths: np.ndarray) -> str:
    lines = [f"sequence lengths in tokens, before max_len: median {np.median(lengths):.0f}, longest {lengths.max()}"]
    counts, edges = np.histogram(lengths, bins=min(HISTOGRAM_BINS, np.ptp(lengths) + 1))
    for count, (low, high) in zip(counts, itertools.pairwise(edges), strict=True):
        bar = "█" * round(HISTOGRAM_WIDTH * count / counts.max())
        lines.append(f"{low:7.0f} to {high:<7.0f}{count:9,} {bar}")
    return "\n".join(lines)


def format_length_bias(lengths: np.ndarray) -> str:
    """`lengths`: [pairs, 2]."""
    share = np.mean(lengths[:, 0] > lengths[:, 1])
    return f"the chosen completion is the longer one in {share:.0%} of pairs"


def format_tree_savings(steps: list[list[Row]]) -> str:
    tree_tokens = 0
    unshared_tokens = 0
    for rows in steps:
        sequences = itertools.chain.from_iterable(row.answers for row in rows)
        token_ids = [sequence.ids for sequence in sequences]
        tree_tokens += count_tree_tokens(token_ids)
        unshared_tokens += sum(map(len, token_ids))
    saving = 1 - tree_tokens / unshared_tokens
    return f"a prefix tree per step saves {saving:.0%} of the tokens: {tree_tokens:,} for {unshared_tokens:,}"
