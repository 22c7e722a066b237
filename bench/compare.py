"""nanoalign against its fastest baseline on a CPU, with real data and, except for Qwen3.5, real models.

python -m bench.compare DATA
python -m bench.compare DATA --quick
python -m bench.compare DATA --works dpo-short sft --search
"""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path

from bench.commands import make_parser
from bench.rows import JsonRow, iter_unique_pairs, read_jsonl, split_last_message
from bench.speed.comparison import add_arguments, run_comparison
from bench.speed.episodes import make_episode_rows
from bench.speed.random_models import write_qwen3_5_once
from bench.speed.workload import Baseline, Workload

FASTEST_TRL = "trl==1.14.2"
LATEST_TRL = "trl==1.21.0"
TORCHTUNE = "torchtune==0.6.1 torchao==0.10.0 torchdata omegaconf sentencepiece"
LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
RANDOM_QWEN3_5 = "qwen3.5-0.8b"  # written under --out
CHARACTERS_IN_4K_TOKENS = 18_000

EPISODES = Workload(
    task="grpo",
    dataset="episodes",
    batch_size=1,
    warmup_steps=1,
    timed_steps=1,
    max_new_tokens=8,
    run_episode="run_scripted_episode",
    baseline=Baseline(requirements=FASTEST_TRL),
)
QWEN3_5_GRPO = Workload(
    task="grpo",
    dataset="short_train",
    batch_size=1,
    warmup_steps=1,
    timed_steps=1,
    model=RANDOM_QWEN3_5,
    baseline=Baseline(requirements=FASTEST_TRL, micro_batch_size=4),
)
WORKLOADS = {
    "dpo-short": Workload(
        task="dpo",
        dataset="short_train",
        batch_size=8,
        baseline=Baseline(
            requirements=FASTEST_TRL,
            micro_batch_size=2,
            sort_by_length=True,
            trainer_config={"precompute_ref_log_probs": True},
        ),
    ),
    "dpo-long-prompt": Workload(
        task="dpo",
        dataset="long_prompt",
        batch_size=2,
        baseline=Baseline(
            requirements=FASTEST_TRL, sort_by_length=True, trainer_config={"precompute_ref_log_probs": True}
        ),
    ),
    "dpo-long-answer": Workload(
        task="dpo",
        dataset="long_answer",
        batch_size=2,
        baseline=Baseline(
            requirements=FASTEST_TRL, sort_by_length=True, trainer_config={"precompute_ref_log_probs": True}
        ),
    ),
    "lora-short": Workload(
        task="dpo",
        dataset="short_train",
        batch_size=8,
        lora_rank=16,
        baseline=Baseline(requirements=FASTEST_TRL, sort_by_length=True, trainer_config={"torch_compile": True}),
    ),
    "lora-long-prompt": Workload(
        task="dpo",
        dataset="long_prompt",
        batch_size=2,
        lora_rank=16,
        baseline=Baseline(
            requirements=FASTEST_TRL, sort_by_length=True, trainer_config={"precompute_ref_log_probs": True}
        ),
    ),
    "lora-long-answer": Workload(
        task="dpo",
        dataset="long_answer",
        batch_size=2,
        lora_rank=16,
        baseline=Baseline(
            requirements=FASTEST_TRL, sort_by_length=True, trainer_config={"precompute_ref_log_probs": True}
        ),
    ),
    "reward-short": Workload(
        task="reward",
        dataset="short_train",
        batch_size=8,
        baseline=Baseline(
            requirements=FASTEST_TRL, micro_batch_size=2, sort_by_length=True, trainer_config={"torch_compile": True}
        ),
    ),
    "reward-long-prompt": Workload(
        task="reward",
        dataset="long_prompt",
        batch_size=2,
        baseline=Baseline(requirements=FASTEST_TRL, sort_by_length=True),
    ),
    "reward-long-answer": Workload(
        task="reward",
        dataset="long_answer",
        batch_size=2,
        baseline=Baseline(requirements=FASTEST_TRL, sort_by_length=True),
    ),
    "dpo-4k": Workload(
        task="dpo",
        dataset="4k",
        batch_size=1,
        warmup_steps=1,
        baseline=Baseline(
            requirements=FASTEST_TRL,
            sort_by_length=True,
            trainer_config={"precompute_ref_log_probs": True, "gradient_checkpointing": True},
        ),
    ),
    "dpo-360m": Workload(
        task="dpo",
        dataset="short_train",
        batch_size=4,
        model=LARGER_MODEL,
        baseline=Baseline(
            requirements=FASTEST_TRL,
            micro_batch_size=2,
            sort_by_length=True,
            trainer_config={"precompute_ref_log_probs": True},
        ),
    ),
    "dpo-2-ranks": Workload(
        task="dpo",
        dataset="short_train",
        batch_size=8,
        world_size=2,
        baseline=Baseline(requirements=FASTEST_TRL, micro_batch_size=2, sort_by_length=True),
    ),
    # The least memory on each side. With ac_mode="auto", nanoalign would checkpoint only on a machine that needs it.
    "lean-full": Workload(
        task="dpo",
        dataset="long_prompt",
        batch_size=1,
        warmup_steps=1,
        timed_steps=1,
        model=LARGER_MODEL,
        settings={"ac_mode": "full"},
        baseline=Baseline(
            requirements=LATEST_TRL,
            sort_by_length=True,
            default_malloc=True,
            trainer_config={"precompute_ref_log_probs": True, "gradient_checkpointing": True},
        ),
    ),
    "lean-lora": Workload(
        task="dpo",
        dataset="long_prompt",
        batch_size=1,
        warmup_steps=1,
        timed_steps=1,
        model=LARGER_MODEL,
        lora_rank=16,
        settings={"ac_mode": "full"},
        baseline=Baseline(
            requirements=LATEST_TRL,
            sort_by_length=True,
            default_malloc=True,
            trainer_config={"precompute_ref_log_probs": True, "gradient_checkpointing": True},
        ),
    ),
    "lean-qlora": Workload(
        task="dpo",
        dataset="long_prompt",
        batch_size=1,
        warmup_steps=1,
        timed_steps=1,
        model=LARGER_MODEL,
        lora_rank=16,
        quantize=True,
        settings={"ac_mode": "full"},
        baseline=Baseline(
            requirements=LATEST_TRL,
            sort_by_length=True,
            default_malloc=True,
            trainer_config={"precompute_ref_log_probs": True, "gradient_checkpointing": True},
        ),
    ),
    # Three packed samples of 512 tokens hold about 8 rows.
    "sft": Workload(
        task="sft",
        dataset="sft_train",
        batch_size=8,
        baseline=Baseline(
            requirements=FASTEST_TRL,
            sort_by_length=True,
            trainer_config={"packing": True, "max_length": 512, "gradient_accumulation_steps": 3},
        ),
    ),
    # Online DPO runs on the installed TRL, which is the last release that has it.
    "online": Workload(task="online_dpo", dataset="short_train", batch_size=8, baseline=Baseline(micro_batch_size=8)),
    "online-long-prompt": Workload(task="online_dpo", dataset="long_prompt", batch_size=1, warmup_steps=1),
    "online-long-tail": Workload(
        task="online_dpo",
        dataset="short_train",
        batch_size=2,
        warmup_steps=1,
        max_new_tokens=1024,
        baseline=Baseline(micro_batch_size=2),
    ),
    "grpo": Workload(
        task="grpo",
        dataset="short_train",
        batch_size=2,
        warmup_steps=1,
        max_new_tokens=256,
        baseline=Baseline(requirements=FASTEST_TRL, micro_batch_size=2),
    ),
    "grpo-gsm8k": Workload(
        task="grpo",
        dataset="gsm8k",
        batch_size=2,
        warmup_steps=1,
        timed_steps=2,
        max_new_tokens=256,
        reward="gsm8k_reward",
        baseline=Baseline(requirements=FASTEST_TRL, micro_batch_size=2),
    ),
    "grpo-long-prompt": Workload(
        task="grpo", dataset="long_prompt", batch_size=1, warmup_steps=1, baseline=Baseline(requirements=FASTEST_TRL)
    ),
    "grpo-long-tail": Workload(
        task="grpo",
        dataset="short_train",
        batch_size=1,
        warmup_steps=1,
        max_new_tokens=1024,
        baseline=Baseline(requirements=FASTEST_TRL, micro_batch_size=2),
    ),
    "episodes": EPISODES,
    "episodes-slow-tools": replace(EPISODES, run_episode="run_slow_tool_episode"),
    "dpo-qwen3.5": Workload(
        task="dpo",
        dataset="short_train",
        batch_size=8,
        warmup_steps=1,
        timed_steps=1,
        model=RANDOM_QWEN3_5,
        baseline=Baseline(
            requirements=FASTEST_TRL,
            micro_batch_size=2,
            sort_by_length=True,
            trainer_config={"precompute_ref_log_probs": True},
        ),
    ),
    "grpo-qwen3.5": QWEN3_5_GRPO,
    "grpo-qwen3.5-gsm8k": replace(
        QWEN3_5_GRPO, dataset="gsm8k", baseline=Baseline(requirements=FASTEST_TRL, micro_batch_size=2)
    ),
    "generate-1": Workload(
        task="generate", dataset="short_train", batch_size=1, warmup_steps=0, timed_steps=1, max_new_tokens=256
    ),
    "generate": Workload(
        task="generate", dataset="short_train", batch_size=32, warmup_steps=0, timed_steps=1, max_new_tokens=64
    ),
    "generate-256": Workload(
        task="generate", dataset="short_train", batch_size=256, warmup_steps=0, timed_steps=1, max_new_tokens=256
    ),
    "generate-long-prompt": Workload(
        task="generate", dataset="long_prompt", batch_size=16, warmup_steps=0, timed_steps=1, max_new_tokens=128
    ),
    "generate-long-tail": Workload(
        task="generate", dataset="short_train", batch_size=32, warmup_steps=0, timed_steps=1, max_new_tokens=1024
    ),
    "prepare": Workload(
        task="prepare",
        dataset="unique_pairs",
        batch_size=20_000,
        warmup_steps=0,
        timed_steps=1,
        baseline=Baseline(requirements=FASTEST_TRL, trainer_config={"dataset_num_proc": os.cpu_count()}),
    ),
}
QUICK_WORKLOADS = ["dpo-short", "sft", "online", "generate"]


def load_rows(data_directory: Path, workload: Workload) -> list[JsonRow]:
    """`workload.dataset` is the stem of a file in `data_directory`, or one of the derived datasets here."""
    if workload.dataset == "unique_pairs":
        return list(iter_unique_pairs(data_directory, workload.row_count))
    if workload.dataset == "episodes":
        return make_episode_rows(workload.row_count)
    if workload.dataset == "4k":
        rows = read_jsonl(data_directory / "long_answer.jsonl")
        rows.sort(key=lambda row: abs(len(str(row)) - CHARACTERS_IN_4K_TOKENS))
    elif workload.dataset == "gsm8k":
        dialogues = [row["messages"] for row in read_jsonl(data_directory / "sft_train.jsonl")]
        rows = [{"prompt": messages[:-1], "answer": messages[-1]["content"]} for messages in dialogues]
    else:
        rows = read_jsonl(data_directory / f"{workload.dataset}.jsonl")
    if len(rows) < workload.row_count:
        raise SystemExit(f"{workload.dataset} has {len(rows)} rows, expected {workload.row_count}. Lower --steps.")
    if workload.task == "sft":
        rows = [split_last_message(row) for row in rows]
    return rows[: workload.row_count]


def list_candidates(workload: Workload) -> list[Baseline]:
    baseline = workload.baseline
    latest = replace(baseline, requirements=LATEST_TRL)
    if workload.task == "generate":
        return [replace(baseline, continuous_batching=True)]
    if workload.task == "online_dpo":
        return [replace(baseline, micro_batch_size=size) for size in (4, 8) if size <= workload.batch_size]
    if workload.run_episode:
        return [replace(baseline, prefill_every_turn=True), replace(baseline, micro_batch_size=2), latest]
    if workload.task == "grpo":
        candidates = [replace(baseline, micro_batch_size=size) for size in (1, 4)]
        return [*candidates, latest, replace(baseline, continuous_batching=True)]
    if workload.task == "sft":
        unpacked = replace(baseline, micro_batch_size=2, trainer_config={})
        return [unpacked, replace(unpacked, requirements=TORCHTUNE), latest, baseline.toggle_config("torch_compile")]
    candidates = [replace(baseline, micro_batch_size=size) for size in (1, 2, 4) if size <= workload.batch_size]
    candidates += [latest, baseline.toggle_config("torch_compile")]
    if workload.task == "dpo":
        candidates.append(baseline.toggle_config("precompute_ref_log_probs"))
    return candidates


def main() -> None:
    parser = make_parser(__doc__, "compare")
    add_arguments(parser, WORKLOADS, repeats=2)
    parser.add_argument(
        "--quick", dest="works", action="store_const", const=QUICK_WORKLOADS, help=", ".join(QUICK_WORKLOADS)
    )
    args = parser.parse_args()
    workloads = dict(WORKLOADS)
    for name in args.works:
        if workloads[name].model == RANDOM_QWEN3_5:
            write_qwen3_5_once(args.out / RANDOM_QWEN3_5)
            workloads[name] = replace(workloads[name], model=str(args.out / RANDOM_QWEN3_5))
    run_comparison(args, workloads, partial(load_rows, args.data), list_candidates)


if __name__ == "__main__":
    main()
