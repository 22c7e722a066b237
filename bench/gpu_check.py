"""Check this machine's GPU in at most 9 minutes: the GPU tests, a short benchmark with a profile, and the memory plan.

python -m bench.gpu_check
python -m bench.gpu_check --parts tests memory-12

It runs offline, on random weights. Each part is a process of its own, with a log in --out. report.md is rewritten after
each part, and a part that fails or times out does not stop the others.
"""

import json
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from bench.commands import make_parser
from files import remove_path

PROFILED_STEP = 5  # after the warm-up and the timed steps
TOP_KERNEL_COUNT = 15
LOG_TAIL_LINES = 12
MEMORY_CAPS_GIB = (24, 12)
BENCHMARK_GIB = 44  # what the benchmark's full fine-tuning of a 1B model is sized for


class Part(NamedTuple):
    name: str
    command: list[str]
    timeout_seconds: float
    min_gpu_gib: float = 0


def list_parts(output_directory: Path) -> list[Part]:
    """The timeouts add up to less than 9 minutes."""
    python = [sys.executable, "-u", "-m"]
    worker_count = min(os.cpu_count() or 1, 8)
    test_files = ["tests/test_gpu.py", "tests/test_decode_kernel.py"]
    parts = [Part("tests", [*python, "pytest", "-q", "--tb=short", f"-n={worker_count}", *test_files], 170)]
    for workload in ("sft-1b", "grpo-1b"):
        command = [*python, "bench.gpu", f"--out={output_directory / workload}", f"--works={workload}"]
        command += ["--sides=nanoalign", "--steps=2", "--set", f"profile_steps={PROFILED_STEP}"]
        parts.append(Part(workload, command, 105, BENCHMARK_GIB))
    for cap_gib in MEMORY_CAPS_GIB:
        parts.append(Part(f"memory-{cap_gib}", [*python, "bench.capped_memory", str(cap_gib)], 75, cap_gib - 1))
    return parts


def run_part(part: Part, log_path: Path) -> str:
    """Returns "passed", "failed" or "timed out"."""
    with log_path.open("w") as log:
        process = subprocess.Popen(part.command, stdout=log, stderr=subprocess.STDOUT, start_new_session=True)
    try:
        return "passed" if process.wait(part.timeout_seconds) == 0 else "failed"
    except subprocess.TimeoutExpired:
        return "timed out"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # its children too, which would keep their GPU memory
        process.wait()


def summarize_trace(trace_path: Path) -> str:
    """A table of the kernels that took the most time in a torch.profiler trace."""
    microseconds: Counter[str] = Counter()
    calls: Counter[str] = Counter()
    for event in json.loads(trace_path.read_bytes())["traceEvents"]:
        if event.get("cat") == "kernel":
            microseconds[event["name"]] += event["dur"]
            calls[event["name"]] += 1
    total = microseconds.total()
    lines = [f"Kernels of one step, {total / 1e3:.0f} ms in all:", "", "| Share | Calls | Kernel |", "|---|---|---|"]
    for name, duration in microseconds.most_common(TOP_KERNEL_COUNT):
        lines.append(f"| {duration / total:.1%} | {calls[name]} | `{name[:100]}` |")
    return "\n".join(lines)


def run_parts(parts: list[Part], output_directory: Path, title: str, gpu_gib: float) -> bool:
    """Returns whether every part that fits on this GPU passed."""
    output_directory.mkdir(parents=True, exist_ok=True)
    sections = [f"# {title}"]
    all_passed = True
    for part in parts:
        if gpu_gib < part.min_gpu_gib:
            section = f"## {part.name}: skipped, since it needs {part.min_gpu_gib} GiB"
        else:
            remove_path(output_directory / part.name)  # bench.gpu would reuse an earlier result
            log_path = output_directory / f"{part.name}.log"
            start = time.monotonic()
            outcome = run_part(part, log_path)
            all_passed &= outcome == "passed"
            log_tail = "\n".join(log_path.read_text(errors="replace").splitlines()[-LOG_TAIL_LINES:])
            section = f"## {part.name}: {outcome} in {time.monotonic() - start:.0f} s\n\n```\n{log_tail}\n```"
            if outcome == "passed":
                for trace_path in (output_directory / part.name).rglob("trace_*.json"):
                    section += f"\n\n{summarize_trace(trace_path)}"
        print(section, end="\n\n", flush=True)
        sections.append(section)
        (output_directory / "report.md").write_text("\n\n".join(sections) + "\n", encoding="utf-8")
    return all_passed


def main() -> None:
    names = [part.name for part in list_parts(Path())]
    parser = make_parser(__doc__, "gpu_check", requires_data=False)
    parser.add_argument("--parts", nargs="+", choices=names, default=names, help="default: all")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no usable GPU. Check the NVIDIA driver with nvidia-smi.")
    gpu = torch.cuda.get_device_properties(0)
    parts = [part for part in list_parts(args.out) if part.name in args.parts]
    if not run_parts(parts, args.out, f"{gpu.name}, torch {torch.__version__}", gpu.total_memory / 2**30):
        sys.exit(f"some parts did not pass. Their logs are in {args.out}.")


if __name__ == "__main__":
    main()
