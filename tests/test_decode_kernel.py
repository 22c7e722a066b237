"""The Triton decode kernel and its work table. Without a GPU, the kernel runs in Triton's interpreter."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT

from ops.decode_kernel import paged_attention_triton
from ops.decode_plan import BLOCK_SIZE, get_max_splits, plan_decode

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def make_block_tables(groups, batch_size, system_prompt_length=0):
    """`groups` has (prompt length, the position of each of its samples). Returns block tables and positions."""
    positions = [position for _, group_positions in groups for position in group_positions]
    block_tables = np.zeros((batch_size, max(positions) // BLOCK_SIZE + 2), np.int64)
    unused_blocks = iter(1 + np.random.default_rng(0).permutation(block_tables.size))
    system_blocks = [next(unused_blocks) for _ in range(min(system_prompt_length // BLOCK_SIZE, block_tables.shape[1]))]
    row = 0
    for prompt_length, group_positions in groups:
        shared_blocks = system_blocks[: prompt_length // BLOCK_SIZE]
        shared_blocks += [next(unused_blocks) for _ in range(prompt_length // BLOCK_SIZE - len(shared_blocks))]
        for position in group_positions:
            unshared_block_count = position // BLOCK_SIZE + 2 - len(shared_blocks)
            blocks = shared_blocks + [next(unused_blocks) for _ in range(unshared_block_count)]
            block_tables[row, : len(blocks)] = blocks
            row += 1
    return block_tables, np.pad(positions, (0, batch_size - row))


def count_key_reads(plan, positions):
    """[B, max position]: how often each row attends to each cached key. And the number of keys that are loaded."""
    reads = np.zeros((len(positions), positions.max()), int)
    loaded_keys = 0
    for first_row, row_count, start, stop, _ in plan.work_items[plan.work_items[:, 1] > 0]:
        stop = min(stop, positions[first_row : first_row + row_count].max())
        reads[first_row : first_row + row_count, start:stop] += 1
        loaded_keys += stop - start
    return reads, loaded_keys


@pytest.mark.parametrize("seed", range(30))
def test_plan_covers_every_cached_key_exactly_once(seed):
    rng = np.random.default_rng(seed)
    groups = []
    for prompt_length in rng.choice([1, 63, 64, 200, 1024, 5000], rng.integers(1, 12)):
        generated = rng.choice([0, 1, 64, 700, 3000], rng.integers(1, 20))
        groups.append((prompt_length, prompt_length + generated))
    row_count = sum(len(group_positions) for _, group_positions in groups)
    block_tables, positions = make_block_tables(groups, row_count + seed % 3, system_prompt_length=seed % 2 * 300)
    num_kv_heads = int(rng.choice([1, 8, 32]))
    plan = plan_decode(block_tables, positions, row_count, num_kv_heads * int(rng.choice([1, 4, 7])), num_kv_heads)

    for steps_since_planning in (0, 15):
        current_positions = (positions + steps_since_planning)[:row_count]
        reads, _ = count_key_reads(plan, current_positions)
        assert np.array_equal(reads, np.arange(reads.shape[1]) < current_positions[:, None])
    assert plan.split_counts.max() <= get_max_splits(len(positions))
    for row, split_count in enumerate(plan.split_counts):
        first_rows, row_counts, _, _, split_indices = plan.work_items.T
        is_for_row = (first_rows <= row) & (row < first_rows + row_counts)
        assert sorted(split_indices[is_for_row]) == list(range(split_count))


@pytest.mark.parametrize("system_prompt_length", [0, 64])
@pytest.mark.parametrize("generated", [0, 128, 1000])
def test_shared_prompts_are_loaded_once(generated, system_prompt_length):
    """Llama 3.2 1B, with 32 prompts of 2,000 tokens x 8 samples."""
    block_tables, positions = make_block_tables([(2000, [2000 + generated] * 8)] * 32, 256, system_prompt_length)
    _, loaded_keys = count_key_reads(plan_decode(block_tables, positions, 256, 32, 8), positions)
    distinct_keys = 32 * (2000 + 8 * generated) - 31 * system_prompt_length
    assert loaded_keys <= (1.08 if system_prompt_length else 1.06) * distinct_keys


@pytest.mark.parametrize(
    "num_heads, num_kv_heads, head_dim, sliding_window",
    [(8, 2, 64, None), (7, 1, 128, None), (2, 2, 96, 100), (4, 1, 256, 200), (3, 1, 8, 1)],
)
def test_kernel_equals_dense_attention(num_heads, num_kv_heads, head_dim, sliding_window):
    device, dtype, tolerance = ("cpu", torch.float32, 1e-5) if IS_INTERPRETED else ("cuda", torch.bfloat16, 2e-2)
    groups = [(300, [300, 301, 470]), (128, [128, 190]), (17, [17]), (1, [1300])]
    block_tables, positions = make_block_tables(groups, batch_size=8, system_prompt_length=64)
    plan = plan_decode(block_tables, positions, 7, num_heads, num_kv_heads)

    torch.manual_seed(0)
    cache = torch.randn(2, block_tables.max() + 1, num_kv_heads, BLOCK_SIZE, head_dim).to(device, dtype)
    fused_qkv = torch.randn(8, num_heads + 2 * num_kv_heads, head_dim).to(device, dtype)
    q, k, v = fused_qkv.split([num_heads, num_kv_heads, num_kv_heads], 1)
    arrays = [[cache[0].data_ptr(), cache[1].data_ptr()], block_tables, positions, *plan]
    actual = paged_attention_triton(q, k, v, *(torch.as_tensor(x, device=device) for x in arrays), sliding_window)

    assert actual.isfinite().all()
    for row, position in enumerate(positions[:7]):
        first_visible = max(position + 1 - sliding_window, 0) if sliding_window else 0
        keys, values = cache[:, block_tables[row]].transpose(1, 2).flatten(2, 3)[:, :, first_visible : position + 1]
        assert torch.equal(keys[:, -1], k[row])
        assert torch.equal(values[:, -1], v[row])
        expected = F.scaled_dot_product_attention(
            q[row, :, None].float(), keys.float(), values.float(), enable_gqa=True
        )
        torch.testing.assert_close(actual[row].float(), expected[:, 0], atol=tolerance, rtol=tolerance)


def test_kernels_compile_for_ampere_hopper_and_blackwell():
    """In a process of its own, since the interpreter replaces the compiler."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, ROOT / "tests/compile_kernels.py"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    assert result.stdout.count("compiled") == 6
