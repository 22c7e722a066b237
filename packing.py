"""Rows to steps, a step to ranks and micro-batches, and a micro-batch to a prefix tree. No padding, and no torch."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

# FlashAttention copies shared keys for each branch. To bound those copies, a micro-batch's sequences, each counted in
# full, add up to at most this many token budgets.
MAX_UNSHARED_TOKEN_RATIO = 16
# The length of the dummy sequence in an empty micro-batch. torch.compile would build separate graphs for length 1.
DUMMY_TOKEN_COUNT = 2


class Tokens(NamedTuple):
    """One sequence: a prompt with one completion."""

    ids: np.ndarray  # [n] int32
    is_target: np.ndarray  # [n] bool, the loss mask. It is never set for the first token, which nothing predicts.


@dataclass
class Row:
    """One training example. A row is never split across micro-batches or ranks."""

    index: int  # in its dataset
    # Its sequences, each beginning with the prompt: a single one, a pair's chosen and rejected, or a prompt's samples.
    answers: list[Tokens]
    # By name, one entry per sequence: a number, or an array with one number per target token. See Batch.per_token.
    values: dict[str, Any] = field(default_factory=dict)
    # Its source: `where` (file and line), `row` (the data's columns) and `prompt` (messages).
    record: dict[str, Any] = field(default_factory=dict)

    @property
    def prompt_ids(self) -> np.ndarray:
        """The tokens before the first target, or all of them in a row that has no completion yet."""
        ids, loss_mask = self.answers[0]
        if not loss_mask.any():
            return ids
        return ids[: loss_mask.argmax()]

    def pick(self, *indices: int) -> "Row":
        """A row with only the sequences at these indices."""
        values = {}
        for name, entries in self.values.items():
            values[name] = [entries[i] for i in indices]
        return Row(self.index, [self.answers[i] for i in indices], values, self.record)


class Step(NamedTuple):
    """One optimizer step. Rows are drawn one rollout at a time. Offline, a rollout is a single step's batch."""

    number: int  # from 1
    rollout: int  # from 1
    drawn: np.ndarray  # the row indices of the whole rollout
    part: slice  # this step's slice of `drawn`
    starts_rollout: bool
    ends_rollout: bool

    @property
    def indices(self) -> np.ndarray:
        """This step's row indices."""
        return self.drawn[self.part]


def plan_steps(
    row_count: int,
    seed: int,
    shuffle: bool,
    total_rows: int,
    batch_size: int,
    max_steps: int | None,
    rollout_batches: int = 1,
    rollout_epochs: int = 1,
) -> list[Step]:
    """Steps of `batch_size` rows, until `total_rows` are drawn. They depend on the seed, and never on the hardware."""
    steps: list[Step] = []
    rollouts = iter_rollouts(row_count, seed, shuffle, total_rows, batch_size * rollout_batches)
    for rollout_number, drawn in enumerate(rollouts, 1):
        starts = list(range(0, len(drawn), batch_size)) * rollout_epochs
        for i, start in enumerate(starts):
            step = Step(
                number=len(steps) + 1,
                rollout=rollout_number,
                drawn=drawn,
                part=slice(start, start + batch_size),
                starts_rollout=i == 0,
                ends_rollout=i == len(starts) - 1,
            )
            steps.append(step)
            if len(steps) == max_steps:
                return steps
    return steps


def iter_rollouts(row_count: int, seed: int, shuffle: bool, total_rows: int, rollout_size: int) -> Iterator[np.ndarray]:
    """Each rollout's row indices. A rollout never spans two epochs."""
    for epoch, remaining_rows in enumerate(range(total_rows, 0, -row_count)):
        order = np.arange(row_count)
        if shuffle:
            order = np.random.default_rng([seed, epoch]).permutation(row_count)
        yield from in_batches(order[:remaining_rows], rollout_size)


def in_batches(items: Any, size: int) -> list[Any]:
    """Consecutive slices of `size` items. The last may be shorter."""
    return [items[start : start + size] for start in range(0, len(items), size)]


def plan_micro_batches(rows: Sequence[Row], token_budget: int, rank_count: int) -> list[list[list[Row]]]:
    """A step's rows as [rank][micro-batch][row]. This replaces a setting for gradient accumulation.

    All ranks get the same number of micro-batches, padded with empty ones, because FSDP's collectives need them all.
    """
    rows_by_rank: list[list[Row]] = [[] for _ in range(rank_count)]
    tokens_by_rank = [0] * rank_count
    token_counts = [count_row_tokens([row]) for row in rows]
    largest_first = sorted(range(len(rows)), key=lambda i: -token_counts[i])
    for i in largest_first:
        least_loaded_rank = tokens_by_rank.index(min(tokens_by_rank))
        rows_by_rank[least_loaded_rank].append(rows[i])
        tokens_by_rank[least_loaded_rank] += token_counts[i]

    plan = [pack_by_token_budget(rank_rows, token_budget) for rank_rows in rows_by_rank]
    micro_batch_count = max(len(micro_batches) for micro_batches in plan)
    for micro_batches in plan:
        while len(micro_batches) < micro_batch_count:
            micro_batches.append([])
    return plan


def pack_by_token_budget(rows: Sequence[Row], token_budget: int) -> list[list[Row]]:
    """One rank's rows as micro-batches. A row that exceeds the budget gets a micro-batch to itself."""
    micro_batches: list[list[Row]] = []
    remaining_tokens = 0
    remaining_unshared_tokens = 0
    previous_ids = np.arange(0)
    for row in sorted(rows, key=lambda row: row.answers[0].ids.tobytes()):  # common prefixes become adjacent
        row_tokens = count_row_tokens([row])
        added_tokens = row_tokens - common_prefix_length(previous_ids, row.answers[0].ids)
        unshared_tokens = sum(len(sequence.ids) for sequence in row.answers)
        if added_tokens > remaining_tokens or unshared_tokens > remaining_unshared_tokens:
            micro_batches.append([])
            remaining_tokens = token_budget
            remaining_unshared_tokens = MAX_UNSHARED_TOKEN_RATIO * token_budget
            added_tokens = row_tokens
        micro_batches[-1].append(row)
        remaining_tokens -= added_tokens
        remaining_unshared_tokens -= unshared_tokens
        previous_ids = row.answers[0].ids
    return micro_batches


@dataclass
class PrefixTree:
    """Sequences in depth-first order, with each shared prefix stored once.

    Token i attends to token j if j <= i < subtree_end[j].
    """

    tokens: np.ndarray  # [T]
    positions: np.ndarray  # [T] each token's depth
    subtree_end: np.ndarray  # [T] one past the index of the last token in each token's subtree
    use_long_rope: np.ndarray  # [T] 0 or 1; see Architecture.long_rope_threshold
    paths: list[np.ndarray]  # for each sequence, the indices of its tokens

    def get_parents(self) -> np.ndarray:
        """[T]: the index of the token that precedes each token in its sequences, or -1 for a first token."""
        parents = np.full(len(self.tokens), -1)
        for path in self.paths:
            parents[path[1:]] = path[:-1]
        return parents

    def get_visible_key_indices(self, start: int, stop: int) -> np.ndarray:
        """The tokens that any of the tokens from start to stop attends to: the first one's ancestors, then those."""
        return np.flatnonzero(self.subtree_end[:stop] > start)


def build_tree(sequences: Sequence[np.ndarray], use_long_rope: Sequence[bool]) -> PrefixTree:
    """In sorted order a sequence shares its longest prefix with the previous one, so only its suffix is appended.

    Sequences that use different RoPE frequencies share nothing.
    """
    if not sequences:
        tree = build_tree([np.zeros(DUMMY_TOKEN_COUNT, np.int32)], [False])
        tree.paths = []
        return tree

    capacity = sum(len(ids) for ids in sequences)
    tokens, positions, subtree_end, long_rope_flags = np.zeros((4, capacity), np.int64)
    paths = [np.arange(0)] * len(sequences)
    size = 0
    previous = None
    for i in sorted(range(len(sequences)), key=lambda i: (use_long_rope[i], sequences[i].tobytes())):
        ids = sequences[i]
        prefix = np.arange(0)
        if previous is not None and use_long_rope[previous] == use_long_rope[i]:
            prefix = paths[previous][: common_prefix_length(sequences[previous], ids)]
        suffix = np.arange(size, size + len(ids) - len(prefix))
        tokens[suffix] = ids[len(prefix) :]
        positions[suffix] = np.arange(len(prefix), len(ids))
        long_rope_flags[suffix] = use_long_rope[i]
        size += len(suffix)
        paths[i] = np.concatenate([prefix, suffix])
        subtree_end[paths[i]] = size
        previous = i
    return PrefixTree(tokens[:size], positions[:size], subtree_end[:size], long_rope_flags[:size], paths)


def common_prefix_length(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    if a[:length].tobytes() == b[:length].tobytes():
        return length
    return int((a[:length] != b[:length]).argmax())


def count_tree_tokens(sequences: Sequence[np.ndarray]) -> int:
    """The size of the sequences' prefix tree, without building it."""
    ordered = sorted(sequences, key=np.ndarray.tobytes)
    shared_tokens = sum(common_prefix_length(a, b) for a, b in itertools.pairwise(ordered))
    return sum(len(ids) for ids in ordered) - shared_tokens


def get_sequences(rows: Sequence[Row]) -> list[Tokens]:
    """All of the rows' sequences, in row order."""
    return [sequence for row in rows for sequence in row.answers]


def count_row_tokens(rows: Sequence[Row]) -> int:
    """The tokens that a micro-batch of these rows computes."""
    return count_tree_tokens([sequence.ids for sequence in get_sequences(rows)])
