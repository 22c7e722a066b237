"""Select the sequences that a script needs of an Example, and fit their tokens to max_len."""

from dataclasses import replace
from enum import StrEnum

import numpy as np

from configurator import RowKind
from errors import UserError
from formats.chat import ChatRenderer, Rendered
from formats.messages import NORMALIZED_KEYS, Message, has_text
from formats.rows import Example
from packing import Tokens

SEQUENCES_PER_ROW = {"dialogues": 1, "answers": 1, "pairs": 2, "prompts": 1}


class Outcome(StrEnum):
    """What happened to a row of the data, as the summary prints it after a count."""

    KEPT = "kept in full"
    TRUNCATED = "truncated to max_len"
    SPLIT = "split at max_len"
    SKIPPED = "skipped by map_row"
    EMPTY = "dropped as empty"
    TOO_LONG = "dropped as too long"
    IDENTICAL = "dropped as the same on both sides"


def extract_prompt(example: Example) -> Example:
    """Return the part of `example` to sample a completion for."""
    prompt = example.prompt
    if example.kind == "text":
        prompt = [example.completions[0][0] | {"role": "user"}]
    elif len(example.completions) == 1:
        last_turns = example.completions[0]
        if last_turns and last_turns[-1]["role"] != "assistant":  # the dialogue continues after its last assistant turn
            prompt = prompt + last_turns
    return replace(example, prompt=prompt, completions=[])


def render_sequences(example: Example, chat: ChatRenderer, kind: RowKind) -> list[Rendered]:
    """Render SEQUENCES_PER_ROW[kind] sequences, or none if the row is empty."""
    if kind == "prompts":
        if not has_text(example.prompt):
            return []
        return [chat.render(example, None)]

    if not example.completions:
        raise UserError("this row has a prompt but no completion, which only a script that samples can use.")
    if len(example.completions) < SEQUENCES_PER_ROW[kind]:
        raise UserError("this is SFT data, with one completion, and this script needs chosen and rejected.")
    completions = example.completions[: SEQUENCES_PER_ROW[kind]]
    if not all(has_assistant_output(completion) for completion in completions):
        return []
    if example.kind != "text" and not has_text(example.prompt + completions[0][:-1]):
        return []

    rendered = [chat.render(example, completion, train_on_history=kind == "dialogues") for completion in completions]
    if not all(sequence.target_spans for sequence in rendered):
        return []
    return rendered


def has_assistant_output(completion: list[Message]) -> bool:
    for message in completion:
        if message["role"] != "assistant":
            continue
        if message["content"].strip() or "tool_calls" in message or message.keys() - NORMALIZED_KEYS:
            return True
    return False


def align_raw_pair(chosen: Tokens, rejected: Tokens) -> None:
    """Start both loss masks at the same index, in place. One completion may merge with the prompt's last token."""
    first_target = min(chosen.is_target.argmax(), rejected.is_target.argmax())
    for sequence in (chosen, rejected):
        sequence.is_target[max(first_target, 1) :] = True


def truncate_row(sequences: list[Tokens], kind: RowKind, max_len: int) -> tuple[list[Tokens], Outcome]:
    """Truncate a row's sequences to `max_len`. Return none of them if the row is then unusable."""
    if not sequences:
        return [], Outcome.EMPTY
    is_too_long = any(len(sequence.ids) > max_len for sequence in sequences)
    if is_too_long:
        sequences = [Tokens(sequence.ids[:max_len], sequence.is_target[:max_len]) for sequence in sequences]
        if kind == "prompts" or not has_targets(sequences):
            return [], Outcome.TOO_LONG
    elif kind != "prompts" and not has_targets(sequences):
        return [], Outcome.EMPTY
    if len(sequences) == 2 and np.array_equal(sequences[0].ids, sequences[1].ids):
        return [], Outcome.IDENTICAL
    return sequences, Outcome.TRUNCATED if is_too_long else Outcome.KEPT


def has_targets(sequences: list[Tokens]) -> bool:
    return all(sequence.is_target.any() for sequence in sequences)


def count_target_tokens(sequences: list[Tokens]) -> int:
    return sum(int(np.count_nonzero(sequence.is_target)) for sequence in sequences)


def split_document(document: Tokens, max_len: int, has_bos: bool) -> list[Tokens]:
    """Split `document` into chunks of at most `max_len` tokens, in which each of its targets is a target once.

    A chunk's first token cannot be a target, so it is BOS if the model uses one, or else the preceding token.
    """
    chunks = []
    for start in range(0, len(document.ids) - 1, max_len - 1):
        ids = document.ids[start : start + max_len].copy()
        is_target = document.is_target[start : start + max_len].copy()
        is_target[0] = False
        if has_bos:
            ids[0] = document.ids[0]
        chunks.append(Tokens(ids, is_target))
    return chunks
