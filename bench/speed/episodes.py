"""A scripted environment that both sides run: a long system prompt, and a fixed number of turns."""

import itertools
import time
import zlib
from collections.abc import Callable, Generator
from typing import Any

from bench.rows import JsonRow

Messages = list[dict[str, Any]]
Episode = Generator[Messages, str, float]

TURN_COUNT = 6
SYSTEM_PROMPT_LINES = 53  # 996 tokens under SmolLM2's tokenizer
SLOW_CALL_INTERVAL = 10
SLOW_CALL_SECONDS = 1.0

# Shared by all episodes of a process, so that both sides sleep equally often whatever they sample.
call_numbers = itertools.count(1)


def make_episode_rows(row_count: int, line_count: int = SYSTEM_PROMPT_LINES) -> list[JsonRow]:
    """Rows with one system prompt of `line_count` lines, and a different user message each."""
    lines = [f"Sensor {index} is on floor {index % 7}, and its limit is {index + 40}." for index in range(line_count)]
    system_message = {"role": "system", "content": "\n".join(lines)}
    rows = []
    for index in range(row_count):
        user_message = {"role": "user", "content": f"Investigate alarm {index}. Which sensor do you read?"}
        rows.append({"prompt": [system_message, user_message]})
    return rows


def call_tool(reply: str) -> str:
    return f"It reads {zlib.crc32(reply.encode()) % 100}."


def call_slow_tool(reply: str) -> str:
    if next(call_numbers) % SLOW_CALL_INTERVAL == 0:
        time.sleep(SLOW_CALL_SECONDS)
    return call_tool(reply)


def run_turns(messages: Messages, tool: Callable[[str], str]) -> Episode:
    """Every reply but the last is a tool call. The score is a hash of all replies, which almost never ties.

    A result is a user message, because the two sides render the tool role differently if the template lacks tools.
    """
    replies = []
    while True:
        reply = yield messages
        replies.append(reply)
        if len(replies) == TURN_COUNT:
            return float(zlib.crc32("\n".join(replies).encode()) % 10007)
        messages = [*messages, {"role": "assistant", "content": reply}, {"role": "user", "content": tool(reply)}]


def run_scripted_episode(messages: Messages, row: JsonRow) -> Episode:
    return (yield from run_turns(messages, call_tool))


def run_slow_tool_episode(messages: Messages, row: JsonRow) -> Episode:
    return (yield from run_turns(messages, call_slow_tool))
