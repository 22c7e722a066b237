"""How data preparation scales: with the row count, on a warm cache, and with the length of a dialogue.

python -m bench.scale DATA [ROW_COUNT ...]
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench.commands import INSTRUCT_MODEL
from bench.rows import iter_unique_pairs, write_jsonl
from formats.chat import ChatRenderer
from formats.messages import make_message
from formats.rows import Example
from pretrained.tokenizer import load_tokenizer

TURN_COUNTS = (500, 5000)


def measure_data_command(data_directory: Path, row_count: int) -> None:
    with tempfile.TemporaryDirectory() as cache_directory:
        path = write_jsonl(Path(cache_directory, "rows.jsonl"), iter_unique_pairs(data_directory, row_count))
        command = [sys.executable, "data.py", f"--data={path}", f"--cache_dir={cache_directory}"]
        for cache_state in ("cold", "warm"):
            start = time.perf_counter()
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            seconds = time.perf_counter() - start
            peak_gb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9
            print(f"{row_count:,} pairs, {cache_state} cache: {seconds:.1f} s, peak {peak_gb:.2f} GB", flush=True)


def measure_long_dialogue(turn_count: int) -> None:
    chat = ChatRenderer(load_tokenizer(INSTRUCT_MODEL))
    messages = []
    for index in range(turn_count):
        role = ("user", "assistant")[index % 2]
        messages.append(make_message(role, f"This is turn {index} of a long talk. " * 4))
    start = time.perf_counter()
    chat.tokenize([chat.render(Example(messages[:-1], []), messages[-1:], train_on_history=True)])
    print(f"a dialogue of {turn_count} turns: {1000 * (time.perf_counter() - start):.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the data directory that docs/benchmarks.md describes")
    parser.add_argument("row_counts", type=int, nargs="*", default=[100_000, 1_000_000])
    args = parser.parse_args()
    for row_count in args.row_counts:
        measure_data_command(args.data, row_count)
    for turn_count in TURN_COUNTS:
        measure_long_dialogue(turn_count)


if __name__ == "__main__":
    main()
