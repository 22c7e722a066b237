"""Draw runs' curves over each other. Every run also saves its own as curves.png.

python plot.py out/dpo out/dpo_lora                        # writes curves.png here
python plot.py out/dpo out/sft --metrics loss eval/loss --out=losses.png
"""

import argparse
from pathlib import Path

from configurator import get_cli_args
from run.curves import plot_runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Path, help="the runs' output directories")
    parser.add_argument("--metrics", nargs="+", default=(), help="default: every metric that varies")
    parser.add_argument("--out", type=Path, default=Path("curves.png"), help="the image to write")
    args = parser.parse_args(get_cli_args())
    args.out.parent.mkdir(parents=True, exist_ok=True)
    plot_runs(args.runs, args.out, args.metrics)
    print(f"wrote {args.out}")


if __name__ == "__main__":
    main()
