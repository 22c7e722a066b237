"""Command lines: the arguments that every benchmark takes, and those that it passes to a script."""

import argparse
import sys
from pathlib import Path
from typing import Any

BASE_MODEL = "HuggingFaceTB/SmolLM2-135M"
INSTRUCT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def make_parser(description: str, name: str, requires_data: bool = True) -> argparse.ArgumentParser:
    """A parser with `--out` (default: out/<name>) and, if `requires_data`, the positional data directory."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    if requires_data:
        parser.add_argument("data", type=Path, help="the data directory that docs/benchmarks.md describes")
    parser.add_argument(
        "--out", type=Path, default=Path("out", name), help="output directory; finished runs in it are reused"
    )
    return parser


def get_python_command(world_size: int = 1) -> list[str]:
    """The start of a command that runs a script or a module on `world_size` ranks."""
    if world_size == 1:
        return [sys.executable]
    return [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={world_size}"]


def format_flags(settings: dict[str, Any]) -> list[str]:
    return [f"--{name}={value}" for name, value in settings.items()]
