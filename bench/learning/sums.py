"""GRPO with config/sums.py: held-out avg@16 and pass@16, before and after training.

python -m bench.learning.sums
"""

from bench.commands import make_parser
from bench.learning.training import get_values, run_training

EVAL_SAMPLES = 16
COLUMNS = {
    f"avg@{EVAL_SAMPLES}": "eval/objective/scores",
    f"pass@{EVAL_SAMPLES}": f"eval/objective/pass@{EVAL_SAMPLES}",
    "Ends with EOS": "eval/completions/eos_share",
    "Mean tokens": "eval/completions/mean_length",
}


def main() -> None:
    parser = make_parser(__doc__, "sums_benchmark", requires_data=False)
    parser.add_argument("configs", nargs="*", help="config files to apply after config/sums.py")
    args = parser.parse_args()
    curves = run_training("grpo", args.out, "config/sums.py", *args.configs, eval_samples=EVAL_SAMPLES)
    print(f"\n| Model | {' | '.join(COLUMNS)} |")
    print("|---" * (len(COLUMNS) + 1) + "|")
    for name, index in (("Before", 0), ("After", -1)):
        cells = [f"{get_values(curves[metric])[index]:.3f}" for metric in COLUMNS.values()]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
