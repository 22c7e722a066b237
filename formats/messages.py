"""Normalise messages and tool schemas to the form that chat templates expect.

The input may use OpenAI's or ShareGPT's keys, and may be serialised as a JSON or Python string.
"""

import ast
import json
import math
import re
from contextlib import suppress
from typing import Any

from errors import UserError

Message = dict[str, Any]

MAX_NESTING_DEPTH = 64
MAP_ROW_HINT = "Set map_row to a function that turns a row into a known shape."
DEFAULT_TOOL_CALL_ID = "call00000"  # Mistral's template requires an id of nine characters
ROLE_ALIASES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "observation": "tool",
    "function": "tool",
    "ipython": "tool",
    "environment": "environment",  # OLMo 3's role for a tool's output
}
# For each key, the value that excludes the message from the loss.
LOSS_MASK_KEYS = {"weight": 0, "loss": False, "train": False, "training": False, "masked": True}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
STRUCTURAL_KEYS = {"role", "from", "content", "value", "tool_calls", "function_call", "tool_call_id"}
BOOKKEEPING_KEYS = set(
    "id index timestamp created_at model finish_reason logprobs annotations language lang country state hashed_ip "
    "header redacted toxic turn_identifier".split()
)
# Any other key of a normalised message is specific to a template, which must read it.
NORMALIZED_KEYS = {"role", "content", "name", "weight", "reasoning_content", "tool_calls", "tool_call_id"}
TEXT_PART_TYPES = (None, "text", "input_text", "output_text")
SERIALIZED_OBJECT_START = re.compile(r"\s*\[?\s*\{")
SERIALIZED_ROLE = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(ROLE_ALIASES)})["']""", re.IGNORECASE)


def make_message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def append_completion(prompt: list[Message], completion: str) -> list[Message]:
    """Return the conversation after sampling. If `prompt` ends in a prefill, `completion` continues that message."""
    if prompt and prompt[-1]["role"] == "assistant":
        prefill = prompt[-1]
        return [*prompt[:-1], prefill | {"content": prefill["content"] + completion}]
    return [*prompt, make_message("assistant", completion)]


def is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | dict) and not value)


def is_nan(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)


def has_text(messages: list[Message]) -> bool:
    return any(message["content"].strip() for message in messages)


def is_message_list(value: Any) -> bool:
    """Whether `value` has the keys of one message, or is a list of such objects."""
    for item in as_list(value):
        if not isinstance(item, dict):
            return False
        has_role = "role" in item or "from" in item
        has_body = any(key in item for key in ("content", "value", "tool_calls", "function_call"))
        if not (has_role and has_body):
            return False
    return True


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def parse_literal(text: str) -> Any:
    """Parse JSON, or the Python repr that pandas and datasets write to CSV. Return None if `text` is neither."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    # The repr of a numpy array separates its items with line breaks instead of commas.
    python_source = re.sub(r"\}\n\s*\{", "}, {", text.strip())
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(python_source)
    return None


def parse_if_string(value: Any, description: str) -> Any:
    """Deserialise `value` if it is a string. `description` names it in the error."""
    if not isinstance(value, str):
        return value
    parsed = parse_literal(value)
    if parsed is None:
        raise UserError(f"{description} is a string, but not valid JSON.")
    return parsed


def parse_list(value: Any, description: str) -> list[Any]:
    """Parse a list that may have been saved as a string, or as its only item."""
    return as_list(parse_if_string(value, description))


def parse_serialized_messages(value: Any, description: str) -> Any:
    """Deserialise a string that holds messages. Return any other value unchanged."""
    if not isinstance(value, str) or not SERIALIZED_OBJECT_START.match(value) or not SERIALIZED_ROLE.search(value):
        return value
    parsed = parse_literal(value)
    if parsed is None and value.lstrip().startswith("["):
        raise UserError(
            f"{description}: this starts like a list of messages, but cannot be read as JSON. Save it as JSONL."
        )
    return parsed if is_message_list(parsed) else value


def parse_messages(value: Any, default_role: str) -> list[Message]:
    """Parse a list of messages, one message, or text, which becomes one message from `default_role`."""
    if isinstance(value, list | dict):
        return [parse_message(item) for item in as_list(value)]
    return [make_message(default_role, parse_text(value))]


def parse_message(item: Any) -> Message:
    role_name = get_role_name(item)
    role = ROLE_ALIASES[role_name]
    content = item.get("content", item.get("value"))
    if len(item) == 2 and isinstance(content, str) and role != "tool" and role_name != "function_call":
        return make_message(role, content)  # the common case
    tool_calls = item.get("tool_calls") or item.get("function_call")
    if role_name == "function_call":  # ShareGPT stores the call as the content
        tool_calls = content
        content = None
    if role == "tool" and isinstance(content, dict):
        check_nesting_depth(content)
        content = json.dumps(content, ensure_ascii=False)

    message = make_message(role, "" if content is None else parse_text(content))
    for key, value in item.items():
        if key not in STRUCTURAL_KEYS and key not in BOOKKEEPING_KEYS and not is_empty(value):
            copy_optional_key(message, key, value)
    if tool_calls:
        message["tool_calls"] = [parse_tool_call(call) for call in parse_list(tool_calls, "a tool call")]
    if role == "tool":
        message["tool_call_id"] = item.get("tool_call_id") or DEFAULT_TOOL_CALL_ID
    if content is None and not tool_calls and message.keys() <= NORMALIZED_KEYS:
        raise UserError(f"a message from {role_name} has no content.")
    return message


def get_role_name(item: Any) -> str:
    """Return the message's role as a key of ROLE_ALIASES."""
    if not isinstance(item, dict):
        raise UserError(f"a message must be an object with a role and content, not {type(item).__name__}.")
    raw_name = item.get("role") or item.get("from")
    if not raw_name:
        keys = ", ".join(map(str, list(item)[:8]))
        raise UserError(f"a message has no role. Its keys are {keys}. {MAP_ROW_HINT}")
    name = str(raw_name).strip().lower()
    if name not in ROLE_ALIASES:
        raise UserError(f"a message has the role {name[:40]!r}. Roles are system, user, assistant and tool.")
    return name


def copy_optional_key(message: Message, key: str, value: Any) -> None:
    """Store `value` in `message` under the normalised name of `key`."""
    if key in LOSS_MASK_KEYS:
        if value not in (0, 1):
            raise UserError(f"a message's {key} must be 0 or 1, not {str(value)[:40]}.")
        if value == LOSS_MASK_KEYS[key]:
            message["weight"] = 0
        elif message["role"] != "assistant":
            raise UserError(f"a {message['role']} message has {key}={value}, but only assistant messages are trained.")
    elif key in REASONING_KEYS:
        reasoning = parse_text(value)
        if message.setdefault("reasoning_content", reasoning) != reasoning:
            raise UserError(f"a message has two different texts as its reasoning. {MAP_ROW_HINT}")
    elif key == "name":
        message[key] = parse_text(value)
    else:
        check_nesting_depth(value)
        message[key] = value


def parse_tool_call(call: Any) -> dict[str, Any]:
    function = call
    if isinstance(call, dict) and call.get("function"):
        function = call["function"]
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError("a tool call has no function name.")
    arguments = parse_if_string(function.get("arguments") or {}, "a tool call's arguments")
    check_nesting_depth(arguments)
    return {
        "id": call.get("id") or DEFAULT_TOOL_CALL_ID,
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def parse_tool_schema(value: Any) -> dict[str, Any]:
    schema = parse_if_string(value, "a tool")
    if not isinstance(schema, dict):
        raise UserError(f"each tool must be a JSON schema, not {type(schema).__name__}.")
    if "function" not in schema:
        schema = {"type": "function", "function": schema}
    check_nesting_depth(schema)
    return schema


def parse_text(value: Any) -> str:
    """Convert a string, a number or a list of OpenAI content parts to a string."""
    if isinstance(value, str):
        return value
    if is_nan(value):
        raise UserError("expected text, but found NaN.")
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    if not isinstance(value, list):
        raise UserError(f"expected text, but found {type(value).__name__}.")
    return "".join(parse_text_part(part) for part in value)


def parse_text_part(part: Any) -> str:
    part_type = type(part).__name__
    if isinstance(part, dict):
        if isinstance(part.get("text"), str) and part.get("type") in TEXT_PART_TYPES:
            return part["text"]
        part_type = part.get("type", "messages")
    raise UserError(f"expected text or text parts, but found {part_type}. Images and audio are not supported.")


def check_nesting_depth(value: Any, depth: int = 0) -> None:
    """Reject a value that would exceed the recursion limit in a template or in json.dumps."""
    if depth > MAX_NESTING_DEPTH:
        raise UserError(f"this row is nested more than {MAX_NESTING_DEPTH} deep.")
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            check_nesting_depth(item, depth + 1)
