"""Seeded properties of prefix trees and micro-batch plans."""

import numpy as np
import pytest
from helpers import make_random_sequences

from packing import Row, Tokens, build_tree, count_row_tokens, count_tree_tokens, plan_micro_batches


@pytest.mark.parametrize("seed", range(20))
def test_tree_stores_each_prefix_once_and_exposes_only_ancestors(seed):
    sequences = [sequence.ids for sequence in make_random_sequences(seed, longest=8)]
    sequences += [sequences[0], sequences[1][:1]]
    tree = build_tree(sequences, [False] * len(sequences))
    prefixes = {tuple(ids[:length]) for ids in sequences for length in range(1, len(ids) + 1)}
    assert len(tree.tokens) == count_tree_tokens(sequences) == len(prefixes)
    for ids, path in zip(sequences, tree.paths, strict=True):
        assert tree.tokens[path].tolist() == ids.tolist()
        assert tree.positions[path].tolist() == list(range(len(ids)))
        for depth, i in enumerate(path):
            visible = [j for j in range(i + 1) if i < tree.subtree_end[j]]
            assert visible == path[: depth + 1].tolist()


@pytest.mark.parametrize("seed", range(20))
def test_plan_holds_each_row_once_within_the_budget(seed):
    sequences = make_random_sequences(seed, n=24, longest=20)
    rows = [Row(i, sequences[2 * i : 2 * i + 2]) for i in range(12)]
    plan = plan_micro_batches(rows, token_budget=70, rank_count=1 + seed % 4)
    assert len({len(rank_batches) for rank_batches in plan}) == 1
    micro_batches = [micro_batch for rank_batches in plan for micro_batch in rank_batches]
    assert sorted(row.index for micro_batch in micro_batches for row in micro_batch) == list(range(12))
    assert all(len(micro_batch) == 1 or count_row_tokens(micro_batch) <= 70 for micro_batch in micro_batches)


def test_key_copies_of_a_long_shared_prefix_are_bounded():
    sequences = [np.append(np.zeros(90), [i, i]).astype(np.int32) for i in range(1, 51)]
    rows = [Row(i, [Tokens(ids, ids > 0)]) for i, ids in enumerate(sequences)]
    (micro_batches,) = plan_micro_batches(rows, token_budget=200, rank_count=1)
    assert [len(micro_batch) for micro_batch in micro_batches] == [34, 16]


def test_prompt_ids_exclude_the_completion():
    ids = np.arange(6)
    assert Row(0, [Tokens(ids, ids >= 4)]).prompt_ids.tolist() == [0, 1, 2, 3]
    assert Row(0, [Tokens(ids, ids < 0)]).prompt_ids.tolist() == ids.tolist()
