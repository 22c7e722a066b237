"""Tree attention against dense attention."""

import numpy as np
import pytest
import torch
from helpers import compute_dense_attention, make_random_sequences

from ops.attention import build_varlen_metadata, make_tree_attention, supports_flash_attention
from packing import build_tree

CPU = torch.device("cpu")


def make_tree(seed):
    return build_tree([sequence.ids for sequence in make_random_sequences(seed, n=5, longest=400)], [False] * 5)


@pytest.mark.parametrize("sliding_window", [None, 50, 300])
@pytest.mark.parametrize("seed", range(3))
def test_block_attention_equals_dense_attention(seed, sliding_window):
    tree = make_tree(seed)
    torch.manual_seed(seed)
    inputs = [torch.randn(len(tree.tokens), heads, 16, requires_grad=True) for heads in (4, 2, 2)]
    expected = compute_dense_attention(tree, sliding_window, *inputs)
    actual = make_tree_attention(tree, np.arange(len(tree.tokens)), sliding_window, 16, CPU, torch.float32)(*inputs)
    torch.testing.assert_close(actual, expected)

    grad_output = torch.randn_like(actual)
    actual_gradients = torch.autograd.grad(actual, inputs, grad_output)
    expected_gradients = torch.autograd.grad(expected, inputs, grad_output)
    torch.testing.assert_close(actual_gradients, expected_gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("query_share", [1.0, 0.7])
@pytest.mark.parametrize("seed", range(3))
def test_varlen_metadata_gives_each_query_its_ancestors(seed, query_share):
    """FlashAttention aligns its causal mask bottom-right: a branch's last query attends to all of the branch's keys."""
    tree = make_tree(seed)
    queries = np.flatnonzero(np.random.default_rng(seed).random(len(tree.tokens)) < query_share)
    key_indices, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k = build_varlen_metadata(tree, queries, CPU)
    assert max_seqlen_q == cu_seqlens_q.diff().max()
    assert max_seqlen_k == cu_seqlens_k.diff().max()
    for path in tree.paths:
        for depth in np.flatnonzero(np.isin(path, queries)):
            i = int(np.searchsorted(queries, path[depth]))
            branch = int((cu_seqlens_q <= i).sum()) - 1
            later_queries = cu_seqlens_q[branch + 1] - 1 - i
            visible = key_indices[cu_seqlens_k[branch] : cu_seqlens_k[branch + 1] - later_queries]
            assert visible.tolist() == path[: depth + 1].tolist()


@pytest.mark.parametrize("cuda_version, expected", [("13.0", True), (None, False)])
def test_flash_attention_is_not_used_on_rocm(monkeypatch, cuda_version, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.version, "cuda", cuda_version)
    assert supports_flash_attention(64, torch.device("cuda"), torch.bfloat16) == expected
