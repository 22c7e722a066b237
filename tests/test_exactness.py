"""The scripts against a plain transformers loop, however a step is split."""

import math
import socket
import subprocess
import sys

import pytest
import torch
from helpers import (
    IN_ORDER,
    REWARD,
    ROOT,
    assert_matches_plain_loop,
    is_reproducible_metric,
    load_model,
    make_model,
    make_pairs,
    make_random_sequences,
    read_metrics,
    run_plain_loop,
    write_jsonl,
)

from batch import token_logps
from engine import Mean, accumulate, count_targets, make_optimizer, update
from packing import Row

LN_2 = pytest.approx(math.log(2), abs=1e-6)
ALL_MEMORY_OPTIONS = dict(
    reshard_after_forward=True,
    custom_sharded_layers="embed_tokens,lm_head",
    cpu_offload=True,
    ac_mode="full",
    ref_mem_strategy="offload",
)
MEMORY_OPTIONS = [
    dict(reshard_after_forward=True),
    dict(reshard_after_forward=False),
    dict(custom_sharded_layers="embed_tokens,lm_head,mlp"),
    dict(cpu_offload=True),
    dict(ac_mode="full"),
    dict(ac_mode="selective", ac_option=2),
    dict(ref_mem_strategy="copy"),
    dict(ref_mem_strategy="offload"),
    dict(hybrid_shard=True),
    ALL_MEMORY_OPTIONS,
]
CHECK_GROUP_TIMEOUTS = """
import shard
import torch
from ops import distributed

def _build_checked_mesh(hybrid_shard):
    mesh = distributed.build_device_mesh(hybrid_shard)
    for group in mesh.get_all_groups():
        assert group._get_backend(torch.device("cpu")).options._timeout == distributed.TIMEOUT
    return mesh

shard.build_device_mesh = _build_checked_mesh
"""


@pytest.mark.parametrize("script", ["sft", "dpo"])
def test_any_token_budget_matches_the_plain_loop(train, tiny, script):
    expected = run_plain_loop(tiny, script)
    for token_budget in (1, 200, 10000):
        assert_matches_plain_loop(train(script, micro_batch_tokens=token_budget, **IN_ORDER), expected)


@pytest.mark.parametrize("world_size", [2, 3])
def test_any_world_size_matches_the_plain_loop(train, tiny, world_size):
    """The third step has one row, so some ranks have none."""
    jobs = []
    for script in ("sft", "dpo"):
        jobs += [(script, dict(micro_batch_tokens=token_budget, **IN_ORDER)) for token_budget in (1, 10000)]
    jobs.append(("dpo", dict(sft_weight=0.5, micro_batch_tokens=1, **IN_ORDER)))
    for (script, settings), output_directory in zip(jobs, train.on_ranks(world_size, jobs), strict=True):
        assert_matches_plain_loop(output_directory, run_plain_loop(tiny, script, settings.get("sft_weight", 0.0)))


def test_memory_options_leave_the_result_unchanged(train, tiny, tmp_path):
    untied = make_model(tmp_path / "untied")
    jobs = [("dpo", options | IN_ORDER | dict(micro_batch_tokens=100, model=untied)) for options in MEMORY_OPTIONS]
    *untied_runs, tied_run = train.on_ranks(2, [*jobs, ("dpo", ALL_MEMORY_OPTIONS | IN_ORDER)])
    expected = run_plain_loop(untied, "dpo")
    for output_directory in untied_runs:
        assert_matches_plain_loop(output_directory, expected)
    assert_matches_plain_loop(tied_run, run_plain_loop(tiny, "dpo"))


def test_cpu_offload_in_one_process(train, tiny):
    (output_directory,) = train.on_ranks(1, [("dpo", dict(cpu_offload=True, ref_mem_strategy="offload", **IN_ORDER))])
    assert_matches_plain_loop(output_directory, run_plain_loop(tiny, "dpo"))


def test_hybrid_sharding_on_two_nodes(train, tiny):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    settings = dict(hybrid_shard=True, micro_batch_tokens=1, save_every=3, **IN_ORDER)
    output_directory, args = train.args(CHECK_GROUP_TIMEOUTS, **settings)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc_per_node=2"]
    torchrun += ["--master_addr=127.0.0.1", f"--master_port={port}"]
    nodes = [subprocess.Popen([*torchrun, f"--node_rank={i}", "train_dpo.py", *args], cwd=ROOT) for i in (0, 1)]
    assert [node.wait(200) for node in nodes] == [0, 0]
    assert_matches_plain_loop(output_directory, run_plain_loop(tiny, "dpo"))


def test_every_metric_is_the_same_on_two_ranks(train):
    """Also with one evaluation row for two ranks, and when sampling from a model that stays sharded."""
    common = dict(eval_fraction=0.1, epochs=2)
    jobs = [
        ("dpo", dict(lora_rank=2)),
        ("reward", {}),
        ("reward", dict(lora_rank=2)),
        ("online_dpo", dict(config=REWARD, num_samples=3)),
        ("online_dpo", dict(config=REWARD, lora_rank=2, batch_size=3)),
    ]
    expected_runs = [train(script, **settings, **common) for script, settings in jobs]

    stay_sharded = REWARD + "import shard\nshard.fits_unsharded = lambda *_: False\n"
    jobs.append(("online_dpo", jobs[-1][1] | dict(config=stay_sharded, rollout_tokens=1)))
    expected_runs.append(expected_runs[-1])
    common["micro_batch_tokens"] = 100
    actual_runs = train.on_ranks(2, [(script, settings | common) for script, settings in jobs])

    for actual_run, expected_run in zip(actual_runs, expected_runs, strict=True):
        for actual, expected in zip(read_metrics(actual_run), read_metrics(expected_run), strict=True):
            for name in filter(is_reproducible_metric, expected):
                assert actual[name] == pytest.approx(expected[name], rel=1e-3, abs=2e-4), (actual_run, name)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("settings", [{}, dict(ref_mem_strategy="copy"), dict(lora_rank=2)])
def test_first_dpo_loss_is_ln_2(train, dtype, settings):
    (metrics,) = read_metrics(train("dpo", dtype=dtype, micro_batch_tokens=150, max_steps=1, **settings))
    assert metrics["loss"] == LN_2
    assert metrics["rewards/accuracies"] == 0.5


def test_sft_adapter_is_part_of_the_reference(train):
    sft_run = train("sft", lora_rank=2, lr=1e-2)
    from_adapter = read_metrics(train("dpo", model=sft_run / "adapter", lora_rank=2))
    from_merged = read_metrics(train("dpo", model=sft_run / "final", lora_rank=2))
    assert from_adapter[0]["loss"] == LN_2
    for name in ("loss", "logps/chosen"):
        assert [line[name] for line in from_adapter] == pytest.approx([line[name] for line in from_merged], rel=1e-5)


def test_reference_cache_is_keyed_by_what_changes_the_log_probs(train, tmp_path):
    rows = make_pairs(4)
    data = write_jsonl(tmp_path / "pairs.jsonl", rows)
    model = make_model(tmp_path / "model")

    def train_and_count_cache_files(**settings):
        assert read_metrics(train("dpo", model=model, data=data, **settings))[0]["loss"] == LN_2
        return len(list((tmp_path / "cache/reference").iterdir()))

    assert train_and_count_cache_files() == 1
    assert train_and_count_cache_files(beta=0.3, lr=1e-4) == 1
    make_model(model, seed=1)
    assert train_and_count_cache_files() == 2
    assert train_and_count_cache_files(dtype="bfloat16") == 3
    assert train_and_count_cache_files(max_len=60) == 4

    template = tmp_path / "template.jinja"
    template.write_text("{% for m in messages %}<|im_start|>{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}")
    assert train_and_count_cache_files(chat_template=template) == 5
    rows[2]["rejected"][0]["content"] += " so"
    write_jsonl(data, rows)
    assert train_and_count_cache_files() == 6


def compute_entropy_objective(model, batch):
    logps, entropy = token_logps(model, batch, entropy=True)
    return {"loss": -logps.sum(), "entropy": Mean(entropy.sum(), len(entropy)), "never": Mean(entropy[:0].sum(), 0)}


def test_mean_metric_ignores_the_loss_divisor_and_the_split(tiny):
    cfg, model = load_model(tiny)
    rows = [Row(i, [sequence]) for i, sequence in enumerate(make_random_sequences(0))]
    per_target = accumulate(cfg, model, rows, compute_entropy_objective, count_targets)
    per_row = accumulate(cfg.replace(micro_batch_tokens=1), model, rows, compute_entropy_objective, len)

    def compute_summed_entropy(model, batch):
        return {"loss": token_logps(model, batch, entropy=True)[1].sum()}

    expected = accumulate(cfg, model, rows, compute_summed_entropy, count_targets)["loss"]
    assert [per_target["entropy"], per_row["entropy"]] == pytest.approx([expected, expected])
    assert per_row["loss"] == pytest.approx(per_target["loss"] * count_targets(rows) / len(rows))
    assert "never" not in per_row


def test_step_with_no_rows_updates_nothing(tiny):
    cfg, model = load_model(tiny, weight_decay=0.1)
    optimizers = make_optimizer(cfg, model)

    def run_step(rows):
        metrics = accumulate(cfg, model, rows, compute_entropy_objective, count_targets)
        update(cfg, model, optimizers, 1e-2, metrics["grad_norm"])
        return metrics, torch.nn.utils.parameters_to_vector(model.parameters())

    _, expected_weights = run_step([Row(0, make_random_sequences(0))])  # AdamW now has momentum
    metrics, actual_weights = run_step([])
    assert metrics == {"loss": 0.0, "grad_norm": 0.0}
    assert torch.equal(actual_weights, expected_weights)
