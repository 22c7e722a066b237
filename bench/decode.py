"""The decoding rate, and its share of the memory bandwidth. On a CPU, also beside llama.cpp and transformers.

python -m bench.decode
python -m bench.decode --sequences 32 --search
python -m bench.decode --model 1b --sequences 1 256 --prompt-tokens 512 --new-tokens 256 --compile     # on a GPU

Every sequence has a different random prompt, and none stops early. The libraries have the same weight dtype and the
same number of threads. llama.cpp's `llama-batched-bench` must be on PATH. It samples nothing, while the others do.
"""

import json
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import generate
from bench.commands import INSTRUCT_MODEL, make_parser
from bench.gpu import MODEL_SHAPES
from bench.models import load_frozen_model
from bench.speed.random_models import write_model_once
from bench.speed.utilization import count_decode_reads, measure_machine_peaks
from inference.engine import InferenceEngine, measure_prompts
from inference.inference_model import convert_for_inference, open_inference_model
from inference.sequence import Request
from model import Transformer
from ops.distributed import init_distributed

LLAMA_CPP_PROGRAM = "llama-batched-bench"
# The first is the fastest that --search found. `--device none` turns off the BLAS backend.
LLAMA_CPP_FLAGS = [
    "--device none --flash-attn on",
    "--device none --flash-attn off",
    "--device none --flash-attn on --kv-unified",
    "--device none --flash-attn on --cache-type-k f32 --cache-type-v f32",
    "--device none --flash-attn off --cache-type-k f32 --cache-type-v f32",
    "--flash-attn on",
]
LLAMA_CPP_CONTEXT_ALIGNMENT = 256


class Durations(NamedTuple):
    prefill_seconds: float
    decode_seconds: float


Measurement = Callable[[np.ndarray, int], Durations]  # (prompts [sequences, tokens], decode steps)


def measure_nanoalign(cfg: generate.Settings, model: Transformer, prompts: np.ndarray, step_count: int) -> Durations:
    cfg = cfg.replace(max_new_tokens=1 + step_count)  # the prefill samples the first token
    requests = [Request(prompt, (i,)) for i, prompt in enumerate(prompts)]
    with open_inference_model(cfg, model) as inference_model:
        start = time.perf_counter()
        engine = InferenceEngine(cfg, inference_model, measure_prompts(requests), stop_ids=[])
        sequences = [engine.add_request(request) for request in requests]
        while not all(sequence.token_ids for sequence in sequences):
            engine.step()
        if any(len(sequence.token_ids) > 1 for sequence in sequences):
            sys.exit(f"{len(prompts)} sequences do not fit in one batch. Lower --sequences.")
        prefill_end = time.perf_counter()
        while engine.scheduler.has_work():
            engine.step()
        durations = Durations(prefill_end - start, time.perf_counter() - prefill_end)
        engine.close()
    return durations


def measure_transformers(model: Any, prompts: np.ndarray, step_count: int) -> Durations:
    token_times = []

    def record_time(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        token_times.append(time.perf_counter())
        return scores

    input_ids = torch.from_numpy(prompts).long()
    start = time.perf_counter()
    model.generate(
        input_ids,
        attention_mask=torch.ones_like(input_ids),
        do_sample=True,
        top_k=0,
        min_new_tokens=1 + step_count,
        max_new_tokens=1 + step_count,
        logits_processor=[record_time],
    )
    return Durations(token_times[0] - start, token_times[-1] - token_times[0])


def measure_llama_cpp(gguf_path: Path, flags: str, prompts: np.ndarray, step_count: int) -> Durations:
    """The program draws prompts of this shape itself."""
    sequence_count, prompt_length = prompts.shape
    context_size = sequence_count * (prompt_length + step_count + LLAMA_CPP_CONTEXT_ALIGNMENT)
    command = [LLAMA_CPP_PROGRAM, "--model", str(gguf_path), "--output-format", "jsonl", *flags.split()]
    command += ["--threads", str(torch.get_num_threads()), "--ctx-size", str(context_size)]
    command += ["-npp", str(prompt_length), "-ntg", str(step_count), "-npl", str(sequence_count)]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    result = json.loads(output)
    return Durations(result["t_pp"], result["t_tg"])


def load_baselines(model_name: str, dtype: torch.dtype, output_directory: Path, search: bool) -> dict[str, Measurement]:
    import transformers  # a GPU run needs neither of these

    from bench.speed.gguf_export import write_gguf

    gguf_path = output_directory / "model.gguf"
    write_gguf(gguf_path, model_name, dtype)
    if search:
        return {f"llama.cpp {flags}": partial(measure_llama_cpp, gguf_path, flags) for flags in LLAMA_CPP_FLAGS}
    hf_model = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype=dtype)
    return {
        "llama.cpp": partial(measure_llama_cpp, gguf_path, LLAMA_CPP_FLAGS[0]),
        "transformers": partial(measure_transformers, hf_model),
    }


def format_rows(
    sequence_count: int, step_count: int, min_seconds: float, results: dict[str, list[Durations]]
) -> list[str]:
    """One Markdown row per library, with the medians of its repeats. `min_seconds` is what the required reads take."""
    decode_seconds = {}
    total_seconds = {}
    for library, repeats in results.items():
        decode_seconds[library] = statistics.median(durations.decode_seconds for durations in repeats)
        total_seconds[library] = statistics.median(sum(durations) for durations in repeats)
    rows = []
    for library in results:
        rate = sequence_count * step_count / decode_seconds[library]
        decode_ratio = decode_seconds[library] / decode_seconds["nanoalign"]
        total_ratio = total_seconds[library] / total_seconds["nanoalign"]
        bandwidth_share = min_seconds / decode_seconds[library]
        cells = [f"{rate:.1f}", f"{bandwidth_share:.0%}", f"{decode_ratio:.2f}x", f"{total_ratio:.2f}x"]
        rows.append(f"| {sequence_count} | {library} | {' | '.join(cells)} |")
    return rows


def main() -> None:
    parser = make_parser(__doc__, "decode", requires_data=False)
    parser.add_argument(
        "--model", default=INSTRUCT_MODEL, help="a Llama model, or 1b or 8b for random weights on a GPU"
    )
    parser.add_argument("--compile", action="store_true", help="as a long training run on a GPU does by default")
    parser.add_argument("--sequences", type=int, nargs="+", default=[1, 32, 128], help="decoded at once")
    parser.add_argument("--prompt-tokens", type=int, default=64)
    parser.add_argument("--new-tokens", type=int, default=96)
    parser.add_argument("--repeats", type=int, default=3, help="runs of each library; the table has their median")
    parser.add_argument("--search", action="store_true", help="try other flags of llama.cpp, and skip transformers")
    args = parser.parse_args()
    has_baselines = not torch.cuda.is_available()
    if has_baselines and not shutil.which(LLAMA_CPP_PROGRAM):
        sys.exit(f"{LLAMA_CPP_PROGRAM} is not on PATH. Install llama.cpp, for example from conda-forge.")

    init_distributed()
    args.out.mkdir(parents=True, exist_ok=True)
    model_name = args.model
    if args.model in MODEL_SHAPES:
        model_name = str(args.out / args.model)
        write_model_once(Path(model_name), MODEL_SHAPES[args.model], stops=False)
    bytes_per_second = measure_machine_peaks()["bytes_per_s"]
    cfg, model = load_frozen_model(generate.Settings(model=model_name, compile=args.compile))
    convert_for_inference(cfg, model, max_batch_size=max(args.sequences))
    measurements: dict[str, Measurement] = {"nanoalign": partial(measure_nanoalign, cfg, model)}
    if has_baselines:
        measurements |= load_baselines(model_name, model.dtype, args.out, args.search)

    print("| Sequences | Library | Decoded tokens/s | Of the bandwidth | nanoalign's speed | With the prefill |")
    print("|---" * 6 + "|")
    rng = np.random.default_rng(0)
    for sequence_count in args.sequences:
        results: dict[str, list[Durations]] = {library: [] for library in measurements}
        for _ in range(args.repeats):
            prompts = rng.integers(model.arch.vocab_size, size=(sequence_count, args.prompt_tokens), dtype=np.int32)
            for library, measure in measurements.items():
                results[library].append(measure(prompts, args.new_tokens))
        read_count = count_decode_reads(
            model.arch, [args.prompt_tokens] * sequence_count, [args.new_tokens] * sequence_count
        )
        min_seconds = read_count * model.dtype.itemsize / bytes_per_second
        print("\n".join(format_rows(sequence_count, args.new_tokens, min_seconds, results)), flush=True)


if __name__ == "__main__":
    main()
