"""Write tool schemas, calls and responses as message text, for templates that do not render them."""

import json
import re
from typing import Any

from formats.messages import Message, make_message

TOOLS_PREAMBLE = (
    "You can call the functions in <tools>. To call one, write "
    '<tool_call>{"name": ..., "arguments": ...}</tool_call>.\n<tools>\n'
)
TOOL_RESPONSE = re.compile(r"<tool_response>\s*(.*?)\s*</tool_response>", re.DOTALL)


def dump_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """transformers' `tojson` filter. jinja's own escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def remove_duplicate_markup(messages: list[Message], tools: list[Any] | None) -> tuple[list[Message], list[Any] | None]:
    """Hermes-style data already holds the schemas and <tool_response> tags that rendering adds."""
    if tools and messages[0]["role"] == "system" and all(holds_schema(messages[0]["content"], tool) for tool in tools):
        tools = None
    unwrapped = []
    for message in messages:
        content = message["content"]
        if message["role"] == "tool" and content.strip() and not TOOL_RESPONSE.sub("", content).strip():
            unwrapped += [message | {"content": response} for response in TOOL_RESPONSE.findall(content)]
        else:
            unwrapped.append(message)
    return unwrapped, tools


def holds_schema(text: str, tool: dict[str, Any]) -> bool:
    function = tool["function"]
    if not isinstance(function, dict):
        return False
    name = re.escape(str(function.get("name")))
    return bool(re.search(rf"""["']name["']\s*:\s*["']{name}["']""", text))


def inline_tool_schemas(messages: list[Message], tools: list[Any]) -> list[Message]:
    schemas = TOOLS_PREAMBLE + "\n".join(map(dump_json, tools)) + "\n</tools>"
    if messages[0]["role"] != "system":
        return [make_message("system", schemas), *messages]
    return [messages[0] | {"content": f"{messages[0]['content']}\n\n{schemas}"}, *messages[1:]]


def inline_tool_calls(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    calls = [f"<tool_call>\n{dump_json(call['function'])}\n</tool_call>" for call in message["tool_calls"]]
    inlined = message | {"content": "\n".join(filter(None, [message["content"], *calls]))}
    del inlined["tool_calls"]
    return inlined


def inline_tool_responses(messages: list[Message]) -> list[Message]:
    """Turn each run of tool messages into one user message."""
    inlined: list[Message] = []
    previous_role = None
    for message in messages:
        if message["role"] == "tool":
            text = f"<tool_response>\n{message['content']}\n</tool_response>"
            if previous_role == "tool":
                text = f"{inlined.pop()['content']}\n{text}"
            inlined.append(make_message("user", text))
        else:
            inlined.append(message)
        previous_role = message["role"]
    return inlined
