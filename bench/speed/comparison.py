"""Runs workloads with the two sides alternating, and writes results.json, table.md and chart.png."""

import argparse
import ast
import sys
from collections.abc import Callable
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from bench.rows import JsonRow
from bench.speed.measurement import measure_job
from bench.speed.report import SideResults, draw_chart, format_table
from bench.speed.utilization import measure_machine_peaks
from bench.speed.workload import SIDES, Baseline, Job, Result, Side, Workload
from files import compute_hash, hash_files, read_json, write_json

ROOT = Path(__file__).parents[2]
SOURCE_DIRECTORIES = ("formats", "inference", "ops", "pretrained", "run")

RowLoader = Callable[[Workload], list[JsonRow]]
CandidateLister = Callable[[Workload], list[Baseline]]  # the baseline settings that --search tries


def parse_setting(text: str) -> tuple[str, Any]:
    """NAME=VALUE, where VALUE is a Python literal or else text."""
    name, separator, value = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got {text!r}")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value


def add_arguments(parser: argparse.ArgumentParser, workloads: dict[str, Workload], repeats: int) -> None:
    names = list(workloads)
    parser.add_argument("--works", nargs="+", choices=names, default=names, metavar="WORKLOAD", help=", ".join(names))
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES, help="default: both")
    parser.add_argument("--repeats", type=int, default=repeats, help="runs of each side; the table has their median")
    parser.add_argument("--steps", type=int, help="timed steps; default: each workload's own number")
    parser.add_argument(
        "--set",
        nargs="+",
        type=parse_setting,
        default=[],
        metavar="NAME=VALUE",
        help="override nanoalign's settings, such as micro_batch_tokens=8192 or profile_steps=7",
    )
    parser.add_argument("--search", action="store_true", help="try other baseline settings, one change at a time")


def select_workloads(args: argparse.Namespace, workloads: dict[str, Workload]) -> dict[str, Workload]:
    """Those that --works names, with --steps and --set applied."""
    selected = {}
    for name in args.works:
        workload = workloads[name]
        selected[name] = replace(
            workload, timed_steps=args.steps or workload.timed_steps, settings=workload.settings | dict(args.set)
        )
    return selected


def get_code_version(side: Side) -> str:
    if side == "baseline":
        return f"{version('trl')} {version('transformers')}"
    paths = list(ROOT.glob("*.py"))
    for directory in SOURCE_DIRECTORIES:
        paths.extend((ROOT / directory).rglob("*.py"))
    return hash_files(sorted(paths))


class ResultStore:
    """results.json. A job is run only if no successful one had the same workload, rows and code."""

    def __init__(self, output_directory: Path, load_rows: RowLoader) -> None:
        self.output_directory = output_directory
        self.load_rows = load_rows
        self.path = output_directory / "results.json"
        stored = read_json(self.path)
        self.runs: dict[str, Result] = stored.get("runs", {})
        self.peaks: dict[str, float] = stored.get("machine_peaks") or measure_machine_peaks()
        torch.cuda.empty_cache()  # the worker needs all of the GPU's memory

    def get_result(self, name: str, side: Side, workload: Workload, repeat: int) -> Result:
        # Drop the other side's settings, so that changing them does not run this side again.
        if side == "nanoalign":
            workload = replace(workload, baseline=Baseline())
            settings = workload.settings
        else:
            workload = replace(workload, settings={})
            settings = {key: value for key, value in asdict(workload.baseline).items() if value}
        rows = self.load_rows(workload)
        key = compute_hash(side, asdict(workload), rows, repeat, get_code_version(side))
        job = Job(side, workload, self.output_directory / "jobs" / f"{name}-{side}-{key[:8]}")
        if "rate" not in self.runs.get(key, {}):
            result = measure_job(job, rows, self.output_directory / "libraries")
            self.runs[key] = {"workload": name, "side": side, "settings": settings} | result
            write_json(self.path, {"machine_peaks": self.peaks, "runs": self.runs})
        result = self.runs[key]
        print(f"{name}, {side} {settings}: {describe_result(result)} ({job.directory})", flush=True)
        return result


def describe_result(result: Result) -> str:
    if "failed" in result:
        return "failed"
    return f"{result['rate']:.3f}/s in {result['peak_gb']:.2f} GB"


def search_baselines(store: ResultStore, workloads: dict[str, Workload], list_candidates: CandidateLister) -> None:
    for name, workload in workloads.items():
        for baseline in [workload.baseline, *list_candidates(workload)]:
            # No repeat has index -1, so the table never reuses a result that was selected for being the best.
            store.get_result(name, "baseline", replace(workload, baseline=baseline), repeat=-1)


def compare_sides(store: ResultStore, workloads: dict[str, Workload], sides: list[Side], repeats: int) -> None:
    results: dict[str, SideResults] = {name: {"nanoalign": [], "baseline": []} for name in workloads}
    failed_jobs = []
    for repeat in range(repeats):
        for name, workload in workloads.items():
            for side in sides:
                result = store.get_result(name, side, workload, repeat)
                if "failed" in result:
                    failed_jobs.append(f"{name} ({side})")
                else:
                    results[name][side].append(result)
                (store.output_directory / "table.md").write_text(format_table(results, store.peaks), encoding="utf-8")

    print(f"\n{format_table(results, store.peaks)}")
    teraflops = store.peaks["flops_per_s"] / 1e12
    print(f"This machine reaches {teraflops:.3f} TFLOP/s and {store.peaks['bytes_per_s'] / 1e9:.0f} GB/s.")
    complete_results = {name: by_side for name, by_side in results.items() if all(by_side.values())}
    if complete_results:
        draw_chart(complete_results, store.output_directory / "chart.png")
    if failed_jobs:
        sys.exit(f"Failed: {', '.join(failed_jobs)}. The same command retries only those jobs.")


def run_comparison(
    args: argparse.Namespace, workloads: dict[str, Workload], load_rows: RowLoader, list_candidates: CandidateLister
) -> None:
    """Do what the arguments of `add_arguments` ask for."""
    args.out.mkdir(parents=True, exist_ok=True)
    store = ResultStore(args.out, load_rows)
    selected = select_workloads(args, workloads)
    if args.search:
        search_baselines(store, selected, list_candidates)
    else:
        compare_sides(store, selected, args.sides, args.repeats)
