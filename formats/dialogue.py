"""Find the boundary between a prompt and its completions, when a row's columns overlap or do not mark it."""

import re
from typing import Any

from errors import UserError
from formats.messages import Message, make_message

CHAT_MARKUP = re.compile(r"<\|\w+\|>|\[INST\]|<start_of_turn>|^### |(Human|User|USER):", re.MULTILINE)
HH_TURN_HEADER = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")


def get_stripped_contents(messages: list[Message]) -> list[str]:
    return [message["content"].strip() for message in messages]


def exclude_system_messages(messages: list[Message]) -> list[Message]:
    return [message for message in messages if message["role"] != "system"]


def is_rendering_of(text: str, messages: list[Message]) -> bool:
    """Whether `text` is `messages` in some chat markup."""
    position = 0
    for content in get_stripped_contents(messages):
        position = text.find(content, position)
        if position < 0:
            return False
    return bool(messages and CHAT_MARKUP.search(text))


def parse_hh_transcript(value: Any) -> Any:
    """Convert a string in hh-rlhf's `Human:` and `Assistant:` markup to messages. Return any other value unchanged."""
    if not isinstance(value, str) or not value.lstrip().startswith("Human:") or "\n\nAssistant:" not in value:
        return value
    parts = HH_TURN_HEADER.split(value.lstrip())[1:]
    return [make_message(role, content) for role, content in zip(parts[::2], parts[1::2], strict=True)]


def get_common_prefix(first: str, second: str) -> str:
    length = min(len(first), len(second))
    for index in range(length):
        if first[index] != second[index]:
            return first[:index]
    return first[:length]


def split_common_prefix(chosen: str, rejected: str) -> tuple[str, list[str]]:
    """Split two full texts after their last shared word. Return the prompt and the two completions."""
    prefix = get_common_prefix(chosen, rejected)
    prompt_length = max(prefix.rfind(" "), prefix.rfind("\n"), 0)
    return prefix[:prompt_length], [chosen[prompt_length:], rejected[prompt_length:]]


def split_dialogue(
    prompt: list[Message], completions: list[list[Message]]
) -> tuple[list[Message], list[list[Message]]]:
    """Return the shared turns and what follows them, whichever column held each turn."""
    if not completions:
        return split_at_last_assistant_turn(prompt)

    first_roles = [completion[0]["role"] for completion in completions if completion]
    if len(first_roles) == len(completions) and "assistant" not in first_roles:
        prompt = remove_repeated_turns(prompt, completions[0])
    elif "user" in first_roles or "system" in first_roles:
        raise UserError("one side of this pair starts with a prompt, and the other with its completion.")

    if len(completions) == 2:
        shared_count = count_shared_turns(*completions)
    else:
        shared_count = count_turns_before_assistant(completions[0])
    return prompt + completions[0][:shared_count], [completion[shared_count:] for completion in completions]


def split_at_last_assistant_turn(dialogue: list[Message]) -> tuple[list[Message], list[list[Message]]]:
    for index in reversed(range(len(dialogue))):
        if dialogue[index]["role"] == "assistant":
            return dialogue[:index], [dialogue[index:]]
    return dialogue, []


def count_turns_before_assistant(completion: list[Message]) -> int:
    count = 0
    while count < len(completion) - 1 and completion[count]["role"] != "assistant":
        count += 1
    return count


def count_shared_turns(chosen: list[Message], rejected: list[Message]) -> int:
    """Count the leading turns that are equal. Each side keeps at least its last turn."""
    max_count = min(len(chosen), len(rejected)) - 1
    count = 0
    while count < max_count and chosen[count] == rejected[count]:
        count += 1
    for side in (chosen, rejected):
        if len(side) > count + 1 and side[count]["role"] in ("user", "system"):
            raise UserError("the two sides of this pair have different prompts.")
    return count


def remove_repeated_turns(prompt: list[Message], dialogue: list[Message]) -> list[Message]:
    """Return the turns of the prompt column that `dialogue`, which starts with a prompt too, does not repeat."""
    dialogue_contents = get_stripped_contents(dialogue)
    prompt_turns = exclude_system_messages(prompt)
    dialogue_turns = exclude_system_messages(dialogue)
    new_turns = []
    for message in prompt:
        if message["role"] != "system" or message["content"].strip() not in dialogue_contents:
            new_turns.append(message)
    if is_earlier_history(prompt_turns, dialogue_turns):
        return new_turns

    is_rendered = len(prompt_turns) == 1 and is_rendering_of(prompt_turns[0]["content"], dialogue_turns[:-1])
    if prompt_turns[-1]["role"] == "assistant":  # it may be the other side's completion
        prompt_turns = prompt_turns[:-1]
    is_repeated = all(content in dialogue_contents for content in get_stripped_contents(prompt_turns))
    if not is_rendered and not is_repeated:
        raise UserError("the completions begin with a prompt that differs from the row's prompt column.")

    new_system_turns = [message for message in new_turns if message["role"] == "system"]
    if new_system_turns and dialogue[0]["role"] == "system":
        raise UserError("the prompt and the completions have different system prompts.")
    return new_system_turns


def is_earlier_history(prompt_turns: list[Message], dialogue_turns: list[Message]) -> bool:
    """Whether `prompt_turns` precede `dialogue_turns`, rather than repeat their start."""
    if not prompt_turns or not dialogue_turns:
        return True
    has_same_start = prompt_turns[0]["content"].strip() == dialogue_turns[0]["content"].strip()
    return prompt_turns[-1]["role"] != "user" and not has_same_start
