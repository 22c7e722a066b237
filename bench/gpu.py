"""nanoalign against the installed TRL on one 80 GB GPU. It runs offline, on random weights and random words.

python -m bench.gpu
python -m bench.gpu --works dpo-1b --sides nanoalign --set profile_steps=7
python -m bench.gpu --works dpo-1b --search
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

from bench.commands import make_parser
from bench.speed.comparison import add_arguments, run_comparison
from bench.speed.random_models import make_random_rows, write_model_once
from bench.speed.workload import Baseline, Workload

# The shapes of Llama 3.2 1B and Llama 3.1 8B. The weights of "1b-stops" end their completions, which needs an lm_head.
MODEL_SHAPES: dict[str, dict[str, Any]] = {
    "1b": dict(hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, tie_word_embeddings=True),
    "1b-stops": dict(hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, tie_word_embeddings=False),
    "8b": dict(hidden_size=4096, intermediate_size=14336, num_hidden_layers=32, tie_word_embeddings=False),
}

# compile=True is nanoalign's default for all but short runs. Where the baseline has expandable_segments, it fills the
# GPU and fits only if no memory is lost to fragmentation.
WORKLOADS = {
    "dpo-1b": Workload(
        task="dpo",
        model="1b",
        dataset="pairs",
        batch_size=64,
        settings={"compile": True},
        baseline=Baseline(
            micro_batch_size=8,
            sort_by_length=True,
            cudnn_attention=True,
            trainer_config={"torch_compile": True, "pad_to_multiple_of": 128},
        ),
    ),
    "sft-1b": Workload(
        task="sft",
        model="1b",
        dataset="dialogues",
        batch_size=128,
        settings={"compile": True},
        baseline=Baseline(
            micro_batch_size=16,
            sort_by_length=True,
            cudnn_attention=True,
            trainer_config={"torch_compile": True, "pad_to_multiple_of": 128},
        ),
    ),
    "online-1b": Workload(
        task="online_dpo",
        model="1b",
        dataset="pairs",
        batch_size=32,
        warmup_steps=1,
        max_new_tokens=128,
        settings={"compile": True},
        baseline=Baseline(micro_batch_size=16, expandable_segments=True, trainer_config={"use_liger_kernel": True}),
    ),
    "grpo-1b": Workload(
        task="grpo",
        model="1b-stops",
        dataset="pairs",
        batch_size=8,
        warmup_steps=1,
        max_new_tokens=1024,
        settings={"compile": True},
        baseline=Baseline(micro_batch_size=8, continuous_batching=True, expandable_segments=True),
    ),
    "generate-1b": Workload(
        task="generate",
        model="1b-stops",
        dataset="pairs",
        batch_size=256,
        warmup_steps=0,
        timed_steps=1,
        max_new_tokens=1024,
        baseline=Baseline(continuous_batching=True),
    ),
    "lora-dpo-8b": Workload(
        task="dpo",
        model="8b",
        dataset="pairs",
        batch_size=32,
        warmup_steps=1,
        lora_rank=16,
        settings={"compile": True},
        baseline=Baseline(
            micro_batch_size=4,
            sort_by_length=True,
            cudnn_attention=True,
            expandable_segments=True,
            trainer_config={"use_liger_kernel": True, "pad_to_multiple_of": 128},
        ),
    ),
}


def list_candidates(workload: Workload) -> list[Baseline]:
    baseline = workload.baseline
    if workload.task == "generate":
        return [replace(baseline, continuous_batching=False)]
    candidates = [
        replace(baseline, micro_batch_size=baseline.micro_batch_size // 2),
        replace(baseline, micro_batch_size=min(baseline.micro_batch_size * 2, workload.batch_size)),
        replace(baseline, cudnn_attention=not baseline.cudnn_attention),
        baseline.toggle_config("use_liger_kernel"),
        baseline.toggle_config("torch_compile"),
    ]
    if workload.task != "online_dpo":
        candidates.append(replace(baseline, requirements="trl==1.14.2"))
        candidates.append(replace(baseline, requirements="trl==1.21.0"))
    if workload.task == "grpo":
        candidates.append(replace(baseline, continuous_batching=False))
    if workload.task == "dpo":
        candidates.append(baseline.toggle_config("precompute_ref_log_probs"))
    return candidates


def main() -> None:
    parser = make_parser(__doc__, "gpu", requires_data=False)
    add_arguments(parser, WORKLOADS, repeats=1)
    parser.add_argument(
        "--models", type=Path, default=Path("out/gpu_models"), help="directory for the random models (3 GB)"
    )
    args = parser.parse_args()
    workloads = {}
    for name in args.works:
        model = WORKLOADS[name].model
        write_model_once(args.models / model, MODEL_SHAPES[model], stops=model.endswith("-stops"))
        workloads[name] = replace(WORKLOADS[name], model=str(args.models / model))
    run_comparison(args, workloads, make_random_rows, list_candidates)


if __name__ == "__main__":
    main()
