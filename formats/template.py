"""Render a chat template in jinja's sandbox, and locate the assistant turns in its output.

Templates do not mark turns, so a few probe conversations are rendered once to learn the header that opens an assistant
turn. Headers and stop tokens are escaped in users' text, so each one in a rendered conversation is the template's.
That takes one render per conversation, however many turns it has.
"""

import re
from datetime import datetime
from typing import Any, ClassVar, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from errors import UserError
from formats.dialogue import get_common_prefix
from formats.messages import DEFAULT_TOOL_CALL_ID, Message, make_message
from formats.tools import (
    dump_json,
    inline_tool_calls,
    inline_tool_responses,
    inline_tool_schemas,
    remove_duplicate_markup,
)
from pretrained.tokenizer import Tokenizer, compile_alternatives, escape_matches

Span = tuple[int, int]  # character offsets of an assistant turn's content and of the stop token that ends it

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
THINK_TAG = re.compile("</?think>")
PREFILL_END = "PREFILL_END_MARKER"

USER_TEXT = "probeA"
ASSISTANT_TEXT = "probeB"
SECOND_USER_TEXT = "probeC"
SYSTEM_TEXT = "probeD"
RESPONSE_TEXT = "probeE"
ARGUMENT_TEXT = "probeF"
SCHEMA_TEXT = "probeG"
PROBE_SYSTEM = make_message("system", SYSTEM_TEXT)
PROBE_USER = make_message("user", USER_TEXT)
PROBE_ASSISTANT = make_message("assistant", ASSISTANT_TEXT)
PROBE_DIALOGUE = [
    PROBE_USER,
    PROBE_ASSISTANT,
    make_message("user", SECOND_USER_TEXT),
    make_message("assistant", "done"),
]
PROBE_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
PROBE_TOOL = {"type": "function", "function": {"name": "f", "description": SCHEMA_TEXT, "parameters": PROBE_PARAMETERS}}
PROBE_CALL = {
    "id": DEFAULT_TOOL_CALL_ID,
    "type": "function",
    "function": {"name": "f", "arguments": {"x": ARGUMENT_TEXT}},
}
PROBE_TOOL_DIALOGUE = [
    PROBE_USER,
    make_message("assistant", "") | {"tool_calls": [PROBE_CALL]},
    make_message("tool", RESPONSE_TEXT) | {"tool_call_id": DEFAULT_TOOL_CALL_ID},
    PROBE_ASSISTANT,
]


def raise_exception(reason: str) -> NoReturn:
    raise TemplateError(reason)


def get_text_between(text: str, start: str, end: str) -> str:
    return text.partition(start)[2].partition(end)[0]


class CachingSandbox(ImmutableSandboxedEnvironment):
    """The safety check depends only on the type and the attribute name. Caching it saves a fifth of a render."""

    is_safe_cache: ClassVar[dict[tuple[type, str], bool]] = {}

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        key = (type(obj), attr)
        if key not in self.is_safe_cache:
            self.is_safe_cache[key] = super().is_safe_attribute(obj, attr, value)
        return self.is_safe_cache[key]


class Template:
    def __init__(self, source: str, tokenizer: Tokenizer, date: datetime, variables: dict[str, Any]) -> None:
        self.source = source
        self.tokenizer = tokenizer
        environment = CachingSandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        environment.filters["tojson"] = dump_json
        self.variables = {**environment.globals, **tokenizer.special_tokens_map, **variables}
        self.variables |= {"raise_exception": raise_exception, "strftime_now": date.strftime}
        # transformers' `generation` block prints its body, as a `with` block does.
        jinja_source = re.sub(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})", r"\1with\2", source)
        try:
            self.compiled = environment.from_string(jinja_source)
        except TemplateError as error:
            raise UserError(f"the chat template is not valid jinja: {error}") from None

        # The template's string literals include the directives that it consumes, such as SmolLM3's "/no_think".
        syntax_tree = environment.parse(jinja_source)
        literals = {str(node.value).strip() for node in syntax_tree.find_all(nodes.Const)}
        self.literal_pattern = compile_alternatives(literal for literal in literals if len(literal) > 2)
        self.readable_keys = literals | {node.attr for node in syntax_tree.find_all(nodes.Getattr)}
        self.expects_inline_reasoning = bool(THINK_TAG.search(source)) and "reasoning_content" not in source
        self.probe_template()
        self.variables |= self.escape_value(variables)

    def run_jinja(self, messages: list[Message], tools: Any = None, add_generation_prompt: bool = False) -> str:
        variables = self.variables | {"messages": messages, "tools": tools}
        variables["add_generation_prompt"] = add_generation_prompt
        try:
            return "".join(self.compiled.root_render_func(self.compiled.new_context(variables, shared=True)))
        except Exception as error:  # a template is a program, and can raise anything
            raise UserError(f"the chat template refused this conversation: {error}") from None

    def try_jinja(self, messages: list[Message], tools: Any = None, add_generation_prompt: bool = False) -> str:
        """Return "" if the template refuses the conversation."""
        try:
            return self.run_jinja(messages, tools, add_generation_prompt)
        except UserError:
            return ""

    def probe_template(self) -> None:
        """Learn the template's turn markup, and which parts of a conversation it renders."""
        dialogue = self.run_jinja(PROBE_DIALOGUE)
        open_prompt = self.run_jinja([PROBE_USER], add_generation_prompt=True)
        self.probe_turn_end(dialogue)
        self.probe_assistant_header(dialogue, open_prompt)

        system_dialogue = self.try_jinja([PROBE_SYSTEM, PROBE_USER, PROBE_ASSISTANT])
        system_prompt = self.try_jinja([PROBE_SYSTEM, PROBE_USER], add_generation_prompt=True)
        self.renders_system = SYSTEM_TEXT in system_dialogue
        self.renders_system_in_prompt = SYSTEM_TEXT in system_prompt

        tool_dialogue = self.try_jinja(PROBE_TOOL_DIALOGUE, [PROBE_TOOL])
        self.renders_tool_schemas = SCHEMA_TEXT in tool_dialogue
        # A template that ignores the schemas was not written for tools, even if it prints any role's content.
        self.renders_tool_calls = self.renders_tool_schemas and ARGUMENT_TEXT in tool_dialogue
        self.renders_tool_responses = self.renders_tool_schemas and RESPONSE_TEXT in tool_dialogue

        headers = [self.assistant_header]
        after_response = get_text_between(tool_dialogue, RESPONSE_TEXT, ASSISTANT_TEXT)
        if self.renders_tool_responses and self.assistant_header not in after_response:
            headers.append(self.extract_header(after_response))  # Mistral continues directly after [/TOOL_RESULTS]
        self.header_pattern = compile_alternatives(headers)
        self.find_reserved_tokens("".join([self.source, dialogue, open_prompt, system_dialogue, tool_dialogue]))
        # Templates trim content and add whitespace around it, which could complete a partly typed header.
        self.reserved_pattern = compile_alternatives([*self.reserved_token_ids, *map(self.strip_header, headers)])

    def probe_turn_end(self, dialogue: str) -> None:
        gap = get_text_between(dialogue, ASSISTANT_TEXT, SECOND_USER_TEXT)
        match = self.tokenizer.special_token_pattern.search(gap)
        if not match or gap[: match.start()].strip():
            raise UserError("the chat template must end each assistant turn with a special token of this tokenizer.")
        self.end_of_turn = match[0]
        self.user_header = gap[match.end() :].strip()
        self.user_header = self.user_header.removeprefix(self.tokenizer.raw_prefix).strip()  # Llama 2 repeats BOS
        # Any stop token ends a turn: OLMo 3 ends the last one with EOS, and Llama 3.1 a built-in call with <|eom_id|>.
        special_token_ids = self.tokenizer.special_token_ids
        eos_tokens = [token for token, token_id in special_token_ids.items() if token_id in self.tokenizer.eos_ids]
        self.stop_pattern = compile_alternatives([self.end_of_turn, *eos_tokens])

    def probe_assistant_header(self, dialogue: str, open_prompt: str) -> None:
        gap = get_text_between(dialogue, USER_TEXT, ASSISTANT_TEXT)
        if open_prompt != self.run_jinja([PROBE_USER]):  # not every template has a generation prompt
            gap = get_common_prefix(gap, open_prompt.partition(USER_TEXT)[2])
        self.assistant_header = self.extract_header(gap)
        if len(self.assistant_header) < 2:
            raise UserError("the chat template must open each assistant turn with a header.")

    def extract_header(self, gap: str) -> str:
        """`gap` precedes an assistant turn's content. Of several special tokens in it, the first ends the last turn."""
        starts = [match.start() for match in self.tokenizer.special_token_pattern.finditer(gap)]
        if starts:
            gap = gap[starts[min(1, len(starts) - 1)] :]
        return gap.strip(" ")

    def strip_header(self, header: str) -> str:
        return header.removeprefix(self.end_of_turn).strip() or header

    def find_reserved_tokens(self, markup: str) -> None:
        """Reserve the special tokens that delimit a conversation. Users may type any other, and the think tags."""
        named_tokens = self.tokenizer.special_tokens_map.values()
        self.reserved_token_ids = {}
        for token, token_id in self.tokenizer.special_token_ids.items():
            is_delimiter = token in markup or token in named_tokens or token_id in self.tokenizer.eos_ids
            if is_delimiter and not THINK_TAG.fullmatch(token):
                self.reserved_token_ids[token] = token_id
        self.reserved_token_pattern = compile_alternatives(self.reserved_token_ids)

    def escape_value(self, value: Any) -> Any:
        """Escape reserved tokens and headers in every string of `value`."""
        if isinstance(value, str) and self.reserved_pattern.search(value):
            return escape_matches(self.reserved_pattern, escape_matches(self.reserved_token_pattern, value))
        if isinstance(value, dict):
            return {self.escape_value(key): self.escape_value(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape_value(item) for item in value]
        return value

    def escape_message(self, message: Message) -> Message:
        if len(message) == 2 and not self.reserved_pattern.search(message["content"]):  # the common case
            return message
        return self.escape_value(message)

    def render(self, messages: list[Message], tools: list[Any] | None, add_generation_prompt: bool = False) -> str:
        """Render a user's conversation. The parts that the template would drop are written into the turns as text."""
        if tools or any(message["role"] == "tool" or "tool_calls" in message for message in messages):
            messages, tools = self.adapt_tools(messages, tools)
        if messages[0]["role"] == "system" and not self.renders_system:
            is_open_prompt = add_generation_prompt and messages[-1]["role"] == "user"
            if not (is_open_prompt and self.renders_system_in_prompt):
                # Mistral v0.3 serves the system prompt in the last user turn, and drops it if another turn follows.
                messages = merge_system_message(messages, into_last_turn=self.renders_system_in_prompt)
        if self.expects_inline_reasoning:
            messages = [inline_reasoning(message) for message in messages]
        messages = [self.escape_message(message) for message in messages]
        return self.run_jinja(messages, self.escape_value(tools), add_generation_prompt)

    def adapt_tools(self, messages: list[Message], tools: list[Any] | None) -> tuple[list[Message], list[Any] | None]:
        messages, tools = remove_duplicate_markup(messages, tools)
        if not self.renders_tool_calls:
            messages = [inline_tool_calls(message) for message in messages]
        if not self.renders_tool_responses:
            messages = inline_tool_responses(messages)
        if tools and not self.renders_tool_schemas:
            return inline_tool_schemas(messages, tools), None
        return messages, tools

    def render_prefill(self, prompt: list[Message], prefill: Message, tools: list[Any] | None) -> str:
        """Render a prompt that ends inside an assistant turn, as transformers' continue_final_message=True does."""
        marked_prefill = prefill | {"content": f"{prefill['content']}{PREFILL_END} "}
        text, marker, rest = self.render([*prompt, marked_prefill], tools).rpartition(PREFILL_END)
        if not marker:
            raise UserError("the chat template would drop this prompt's prefill.")
        trims_content = not rest.startswith(" ")
        return text.rstrip() if trims_content else text

    def find_assistant_spans(self, text: str) -> list[Span]:
        spans = []
        header = self.header_pattern.search(text)
        while header:
            stop = self.stop_pattern.search(text, header.end())
            if not stop:
                break
            # Of several consecutive tool responses, only the last is followed by the assistant's content.
            *_, last_header = self.header_pattern.finditer(text, header.start(), stop.start())
            spans.append((last_header.end(), stop.start()))
            header = self.header_pattern.search(text, stop.start())
        return spans

    def is_already_rendered(self, prompt: str, completion: str) -> bool:
        """Whether the strings hold a user turn and then an assistant turn in this template's markup."""
        if not self.user_header or self.user_header not in (prompt or completion):
            return False
        header = self.strip_header(self.assistant_header)
        if not prompt:
            return header in completion
        if completion.lstrip().startswith(header):
            return True
        _, found_header, prefill = prompt.rpartition(header)
        if not found_header or self.stop_pattern.search(prefill):
            return False
        starts_with_markup = prompt.lstrip().startswith((self.user_header, *self.reserved_token_ids))
        return starts_with_markup or not THINK_TAG.sub("", prefill).strip()


def inline_reasoning(message: Message) -> Message:
    reasoning = message.get("reasoning_content")
    if not reasoning:
        return message
    return message | {"content": f"<think>\n{reasoning.strip()}\n</think>\n\n{message['content']}"}


def merge_system_message(messages: list[Message], into_last_turn: bool) -> list[Message]:
    """Move the leading system message to the start of the first or the last user turn."""
    system, *turns = messages
    user_indices = [index for index, message in enumerate(turns) if message["role"] == "user"]
    if into_last_turn and user_indices:
        index = user_indices[-1]
    elif 0 in user_indices:
        index = 0
    else:
        return [make_message("user", system["content"]), *turns]
    turns[index] = make_message("user", f"{system['content']}\n\n{turns[index]['content']}")
    return turns
