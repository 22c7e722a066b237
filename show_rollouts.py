"""Print the samples that an online run logged at one step, best score first, with each reward.

python show_rollouts.py out/grpo               # the last logged step, also while the run is training
python show_rollouts.py out/grpo --step=10
"""

import argparse
import json
import math
import textwrap
from pathlib import Path
from typing import Any

from configurator import get_cli_args
from errors import UserError, escape_control_characters
from files import iter_log

Record = dict[str, Any]  # a line of rollouts.jsonl


def read_step_records(directory: Path, step: int | None) -> list[Record]:
    """Return the records of `step` or, if that is None, of the last logged step."""
    path = directory / "rollouts.jsonl"
    logged_steps = {record["step"] for record in iter_log(path)}
    if not logged_steps:
        raise UserError(f"{path} has no samples. Online scripts write it, unless log_rollouts is 0.")
    if step is None:
        step = max(logged_steps)
    if step not in logged_steps:
        raise UserError(f"{path} has no step {step}. Its steps are from {min(logged_steps)} to {max(logged_steps)}.")
    return [record for record in iter_log(path) if record["step"] == step]


def group_by_prompt(records: list[Record]) -> list[list[Record]]:
    groups: dict[int, list[Record]] = {}
    for record in records:
        groups.setdefault(record["row"], []).append(record)
    return list(groups.values())


def count_common_messages(records: list[Record]) -> int:
    """The length of the conversation that all samples begin with. Episodes differ after it."""
    count = 0
    for messages in zip(*(record["messages"] for record in records), strict=False):
        if any(message != messages[0] for message in messages):
            break
        count += 1
    return count


def get_sort_score(record: Record) -> float:
    if record["score"] is None:  # no reward scored it
        return -math.inf
    return record["score"]


def format_score(score: float | None) -> str:
    if score is None:
        return "none"
    return f"{score:.4g}"


def indent_text(text: str) -> str:
    """Sampled text is indented, so that it cannot be mistaken for a header."""
    return textwrap.indent(text or "(empty)", "    ")


def format_messages(messages: list[Record]) -> list[str]:
    lines = []
    for message in messages:
        parts = [message.get("content"), *map(json.dumps, message.get("tool_calls", []))]
        lines += [f"{message['role']}:", indent_text("\n".join(filter(None, parts)))]
    return lines


def format_group(records: list[Record]) -> str:
    common_count = count_common_messages(records)
    lines = [f"=== step {records[0]['step']} ===", *format_messages(records[0]["messages"][:common_count])]
    for record in sorted(records, key=get_sort_score, reverse=True):
        fields = [f"score {format_score(record['score'])}"]
        fields += [f"{name} {format_score(reward)}" for name, reward in record["rewards"].items()]
        fields.append(f"finish_reason {record['finish_reason']}")
        lines += ["", f"--- {' | '.join(fields)}"]
        if len(record["messages"]) > common_count:
            lines += [*format_messages(record["messages"][common_count:]), "assistant:"]
        lines.append(indent_text(record["completion"]))
    return escape_control_characters("\n".join(lines) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path, help="the run's output directory")
    parser.add_argument("--step", type=int, help="default: the last logged step")
    args = parser.parse_args(get_cli_args())
    for records in group_by_prompt(read_step_records(args.run, args.step)):
        print(format_group(records))


if __name__ == "__main__":
    main()
