"""Tool use: the model answers arithmetic questions by calling a calculator.

python train_sft.py examples/calculator.py     # the format of a call, for a model that does not know it
python train_grpo.py examples/calculator.py
python eval.py examples/calculator.py

The chat template shows the model the schemas in the row's `tools`, and its calls are checked against the same schemas.
A call is parsed, and is never executed as code. Inside <tool_call> tags, it is `{"name": ..., "arguments": ...}`, as in
Qwen3's template and in any that has no tools of its own, or Qwen3.5's `<function=NAME><parameter=NAME>VALUE...`.
"""

import json
import operator
import random
import re
from collections.abc import Generator
from typing import Any

_MAX_TURNS = 3
_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_JSON_TYPES = {"integer": int, "string": str}
_CALCULATE_SCHEMA = {
    "name": "calculate",
    "description": "Compute a op b.",
    "parameters": {
        "type": "object",
        "properties": {
            "a": {"type": "integer"},
            "op": {"type": "string", "enum": list(_OPERATIONS)},
            "b": {"type": "integer"},
        },
        "required": ["a", "op", "b"],
    },
}


def calculate(a: int, op: str, b: int) -> int:
    return _OPERATIONS[op](a, b)


_FUNCTIONS = {"calculate": calculate}


def find_tool_calls(reply: str) -> list[str]:
    """The text inside each pair of <tool_call> tags."""
    return re.findall(r"<tool_call>(.*?)</tool_call>", reply, re.DOTALL)


def check_arguments(arguments: Any, parameters: dict[str, Any]) -> None:
    """Raise ValueError unless `arguments` fit the schema `parameters`, all of whose properties are required."""
    properties = parameters["properties"]
    if not isinstance(arguments, dict) or arguments.keys() != properties.keys():
        raise ValueError(f"arguments must be an object with the keys {', '.join(properties)}")
    for name, schema in properties.items():
        if type(arguments[name]) is not _JSON_TYPES[schema["type"]]:  # isinstance would accept true as an integer
            raise ValueError(f"{name} must have the type {schema['type']}")
        if "enum" in schema and arguments[name] not in schema["enum"]:
            raise ValueError(f"{name} must be one of {', '.join(schema['enum'])}")


def decode_call(text: str) -> Any:
    """{"name": ..., "arguments": ...}, from either format. Qwen3.5's values are not quoted, so digits are a number."""
    function = re.fullmatch(r"<function=(\w+)>(.*)</function>", text.strip(), re.DOTALL)
    if not function:
        return json.loads(text)
    arguments = {}
    for name, value in re.findall(r"<parameter=(\w+)>\n(.*?)\n</parameter>", function[2], re.DOTALL):
        arguments[name] = int(value) if re.fullmatch(r"-?\d+", value) else value
    return {"name": function[1], "arguments": arguments}


def parse_tool_call(text: str, tools: list[dict]) -> tuple[str, dict[str, Any]]:
    """The function's name and its arguments. Raises ValueError unless `text` is a valid call of one of `tools`."""
    call = decode_call(text)
    schemas = [tool["function"] for tool in tools]
    for schema in schemas:
        if isinstance(call, dict) and call.get("name") == schema["name"]:
            check_arguments(call.get("arguments"), schema["parameters"])
            return call["name"], call["arguments"]
    raise ValueError(f"name must be one of {', '.join(schema['name'] for schema in schemas)}")


def run_tool_call(text: str, tools: list[dict]) -> str:
    """The result, or an error message for the model. An exception that left `run_episode` would stop the run."""
    try:
        name, arguments = parse_tool_call(text, tools)
        return str(_FUNCTIONS[name](**arguments))
    except ValueError as error:
        return f"Error: {error}"


def score_reply(reply: str, expected: int) -> float:
    """1 if the reply's last integer is `expected`."""
    integers = re.findall(r"-?\d+", reply.replace(",", ""))
    return float(integers[-1:] == [str(expected)])


def run_episode(messages: list[dict], row: dict[str, Any]) -> Generator[list[dict], str, float]:
    """The first reply without a tool call is the answer. An episode with no answer in `_MAX_TURNS` turns scores 0."""
    for _ in range(_MAX_TURNS):
        reply = yield messages
        calls = find_tool_calls(reply)
        if not calls:
            return score_reply(reply, row["result"])
        results = [{"role": "tool", "content": run_tool_call(call, row["tools"])} for call in calls]
        messages = [*messages, {"role": "assistant", "content": reply}, *results]
    return 0.0


def make_rows(row_count: int, seed: int = 0) -> list[dict[str, Any]]:
    """Distinct questions on three-digit numbers. `arguments` holds the call that answers each."""
    generator = random.Random(seed)
    rows = []
    for a in generator.sample(range(100, 1000), row_count):
        op = generator.choice(list(_OPERATIONS))
        b = generator.randrange(100, 1000)
        row = {
            "prompt": [{"role": "user", "content": f"What is {a} {op} {b}?"}],
            "tools": [{"type": "function", "function": _CALCULATE_SCHEMA}],
            "arguments": {"a": a, "op": op, "b": b},
            "result": calculate(a, op, b),
        }
        rows.append(row)
    return rows


def make_transcript(row: dict[str, Any]) -> dict[str, Any]:
    """An SFT row: the correct call, its result and the answer."""
    call = {"type": "function", "function": {"name": "calculate", "arguments": row["arguments"]}}
    turns = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": str(row["result"])},
        {"role": "assistant", "content": f"It is {row['result']}."},
    ]
    return {"messages": row["prompt"] + turns, "tools": row["tools"]}


_rows = make_rows(512)
_held_out_rows = _rows[:32]
_warmup_rows = _rows[32:64]
_training_rows = _rows[64:]
_episode_settings = {"data": _training_rows, "eval_data": _held_out_rows, "eval_samples": 4}

max_new_tokens = 64
sft = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "data": [make_transcript(row) for row in _warmup_rows],
    "out_dir": "out/calculator_sft",
    "batch_size": 4,
    "lr": 2e-4,
}
grpo = _episode_settings | {
    "model": "out/calculator_sft/final",
    "out_dir": "out/calculator",
    "batch_size": 2,
    "num_samples": 8,
    "max_steps": 20,
    "lr": 3e-5,
}
eval = _episode_settings | {"model": "out/calculator/final"}
