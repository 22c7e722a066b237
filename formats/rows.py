"""Parse a row of a user's data, in any known shape, into a prompt and its completions."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

from errors import UserError
from formats.dialogue import (
    exclude_system_messages,
    get_stripped_contents,
    is_rendering_of,
    parse_hh_transcript,
    split_common_prefix,
    split_dialogue,
)
from formats.messages import (
    MAP_ROW_HINT,
    Message,
    is_empty,
    is_message_list,
    is_nan,
    make_message,
    parse_if_string,
    parse_list,
    parse_message,
    parse_messages,
    parse_serialized_messages,
    parse_text,
    parse_tool_schema,
)
from formats.shapes import (
    DIALOGUE_COLUMNS,
    METADATA_COLUMN,
    OPTIONAL_COLUMNS,
    PAIR_COLUMNS,
    SIGNIFICANT_COLUMNS,
    Shape,
    detect_shape,
)

Columns = dict[str, Any]


@dataclass
class Example:
    prompt: list[Message]
    completions: list[list[Message]]  # none, one, or chosen and rejected
    tools: list[Any] | None = None
    kind: Literal["messages", "strings", "text"] = "messages"  # the last two can be trained on with no template
    template_variables: dict[str, Any] | None = None
    prefill: Message | None = None  # an unfinished assistant turn after the prompt, which sampling continues
    is_from_dataset: bool = True  # False for a later turn of an episode, which holds sampled text and tool output
    is_conversational: bool = True  # False if the data holds the prompt as one plain string


def parse_row(row: Any, applies_template: bool = True) -> tuple[Example, Shape]:
    """Parse a row to train on, and reject it if a column that could change its meaning would be ignored.

    `applies_template`: plain strings will be rendered with a chat template, rather than concatenated.
    """
    columns = normalize_columns(row)
    example, shape = build_example(columns, detect_shape(tuple(columns)), applies_template)
    check_unused_columns(columns, shape, example)
    return example, shape


def parse_prompt_row(row: Any, applies_template: bool = True) -> tuple[Example, Shape]:
    """Parse a row to sample from. Only its prompt is checked: the other columns, of any type, are for the reward."""
    columns = normalize_columns(row)
    shape = detect_shape(tuple(columns), prompt_only=True)
    while "prompt" in shape.unused_columns:
        # As in TRL, `prompt` is the prompt. Another column takes precedence only if it holds the same conversation.
        with suppress(UserError):
            example, prompt_shape = build_prompt_example(columns, shape, applies_template)
            if repeats_dialogue(columns["prompt"], example):
                return example, prompt_shape
        del columns[shape.prompt_column]
        shape = detect_shape(tuple(columns), prompt_only=True)

    example, shape = build_prompt_example(columns, shape, applies_template)
    if shape.name == "implicit prompt":
        check_for_unknown_prompt_column(columns, shape, example)
    return example, shape


def normalize_columns(row: Any) -> Columns:
    """Lower-case the column names and drop nulls."""
    if not isinstance(row, dict):
        raise UserError(f"a row must be an object with named columns, not {type(row).__name__}.")
    columns = {}
    for name, value in row.items():
        if value is not None:
            columns[str(name).strip().lower()] = "" if is_nan(value) else value  # pandas' empty cell is NaN
    return columns


def build_prompt_example(columns: Columns, shape: Shape, applies_template: bool) -> tuple[Example, Shape]:
    """Like build_example, but ignore context and completion columns whose type cannot be a part of the prompt."""
    prompt = parse_serialized_messages(columns[shape.prompt_column], shape.prompt_column)
    context_columns: tuple[str, ...] = ()
    if isinstance(prompt, str):
        context_columns = tuple(name for name in shape.context_columns if isinstance(columns[name], str | int | float))
    shape = replace(shape, context_columns=context_columns)

    # Completion columns are still parsed if possible, because they may hold turns of the prompt.
    completions = [columns[name] for name in shape.completion_columns]
    is_parsable = all(isinstance(value, str) or is_message_list(value) for value in completions)
    if not is_parsable and shape.name != "implicit prompt":
        shape = discard_completion_columns(shape)
    return build_example(columns, shape, applies_template, prompt_only=True)


def discard_completion_columns(shape: Shape) -> Shape:
    return replace(shape, completion_columns=(), unused_columns=shape.unused_columns + shape.completion_columns)


def build_example(
    columns: Columns, shape: Shape, applies_template: bool, prompt_only: bool = False
) -> tuple[Example, Shape]:
    """Also return `shape`, in which a completion column that was not needed is now listed as unused."""
    if shape.name == "text":
        return build_text_example(columns), shape
    if shape.name == "OpenAI preference" and isinstance(columns["input"], dict):
        request = columns["input"]  # it also holds the tools
        columns = columns | request | {"input": request.get("messages")}

    prompt_value, completion_values = get_prompt_and_completions(columns, shape, applies_template)
    prompt = parse_messages(prompt_value, "user")
    completions = [parse_messages(value, "assistant") for value in completion_values]

    if ends_with_assistant_turn(prompt) and any(starts_with_assistant_turn(side) for side in completions):
        last_content = get_stripped_contents(prompt[-1:])
        if last_content in map(get_stripped_contents, completions):
            prompt = prompt[:-1]
        elif prompt_only or shape.completion_columns == ("answer",):  # a gold answer beside a worked one
            completions = []
            shape = discard_completion_columns(shape)
        else:
            raise UserError(
                f"{shape.prompt_column} already ends with an assistant turn, and {shape.completion_columns[0]} "
                f"is another. {MAP_ROW_HINT}"
            )

    prefill = None
    may_have_prefill = prompt_only and not completions and shape.prompt_column not in DIALOGUE_COLUMNS
    if may_have_prefill and ends_with_assistant_turn(prompt) and prompt[-1]["content"].strip():
        prefill = prompt.pop()
    else:
        prompt, completions = split_dialogue(prompt, completions)

    earlier_turns = parse_system_columns(columns, prompt) + parse_history(columns)
    tools = parse_tools(columns)
    example = Example(earlier_turns + prompt, completions, tools, prefill=prefill)
    example.template_variables = parse_template_variables(columns)
    if isinstance(prompt_value, str) and not earlier_turns and not tools:
        example.is_conversational = len(prompt) > 1
        has_messages = any(isinstance(value, list | dict) for value in completion_values)
        if shape.name in ("prompt", "implicit prompt") and not has_messages:
            example.kind = "strings"
    return example, shape


def ends_with_assistant_turn(messages: list[Message]) -> bool:
    return bool(messages) and messages[-1]["role"] == "assistant"


def starts_with_assistant_turn(messages: list[Message]) -> bool:
    return bool(messages) and messages[0]["role"] == "assistant"


def build_text_example(columns: Columns) -> Example:
    for name in OPTIONAL_COLUMNS:
        if columns.get(name):
            raise UserError(f"the column {name} would be ignored in a row of the text shape. {MAP_ROW_HINT}")
    text = parse_text(parse_serialized_messages(columns["text"], "text"))
    return Example([], [[make_message("assistant", text)]], kind="text", is_conversational=False)


def get_prompt_and_completions(columns: Columns, shape: Shape, applies_template: bool) -> tuple[Any, list[Any]]:
    """Return each as a string or as unparsed messages."""
    prompt = parse_serialized_messages(columns[shape.prompt_column], shape.prompt_column)
    completions = [parse_serialized_messages(columns[name], name) for name in shape.completion_columns]

    if shape.name == "implicit prompt":
        completions = [parse_hh_transcript(value) for value in completions]
        if all(isinstance(value, str) for value in completions):
            return split_common_prefix(*completions)
        return [], completions
    if applies_template:
        prompt, completions = parse_hh_columns(prompt, completions)

    contexts = [parse_text(columns[name]) for name in shape.context_columns]
    contexts = [context for context in contexts if context.strip()]
    if contexts:
        prompt = "\n\n".join([parse_text(prompt), *contexts])
    if shape.prompt_column in DIALOGUE_COLUMNS:
        prompt = parse_list(prompt, shape.prompt_column)
    return prompt, completions


def parse_hh_columns(prompt: Any, completions: list[Any]) -> tuple[Any, list[Any]]:
    """Convert hh-rlhf transcripts to messages, so that the chat template does not wrap their markup."""
    completions = [parse_hh_transcript(value) for value in completions]
    turns = parse_hh_transcript(prompt)
    if turns is prompt:
        return prompt, completions
    if not turns[-1]["content"].strip():  # the transcript ends with the header of the completion
        turns = turns[:-1]
    for index, value in enumerate(completions):
        if isinstance(value, str):
            completions[index] = value.removeprefix(" ")  # the space after that header
    return turns, completions


def parse_system_columns(columns: Columns, prompt: list[Message]) -> list[Message]:
    """Return the system message to put before `prompt`, or no message if there is none or `prompt` has it."""
    contents = [parse_text(columns[name]) for name in ("system", "system_prompt") if columns.get(name)]
    if not contents:
        return []
    if contents[0] != contents[-1]:
        raise UserError("the columns system and system_prompt differ.")
    if not prompt or prompt[0]["role"] != "system":
        return [make_message("system", contents[0])]
    if prompt[0]["content"] != contents[0]:
        raise UserError("the system column and the first message give different system prompts.")
    return []


def parse_history(columns: Columns) -> list[Message]:
    """Parse earlier turns, given as messages or as [user, assistant] pairs."""
    messages = []
    for item in parse_list(columns.get("history") or [], "history"):
        if isinstance(item, list) and len(item) == 2:
            messages.append(make_message("user", parse_text(item[0])))
            messages.append(make_message("assistant", parse_text(item[1])))
        else:
            messages.append(parse_message(item))
    return messages


def parse_tools(columns: Columns) -> list[Any] | None:
    value = columns.get("tools") or columns.get("functions")
    if not value:
        return None
    return [parse_tool_schema(tool) for tool in parse_list(value, "tools")] or None


def parse_template_variables(columns: Columns) -> dict[str, Any]:
    variables = parse_if_string(columns.get("chat_template_kwargs") or {}, "chat_template_kwargs")
    if not isinstance(variables, dict):
        raise UserError(f"chat_template_kwargs must be an object, not {type(variables).__name__}.")
    return variables


def check_unused_columns(columns: Columns, shape: Shape, example: Example) -> None:
    for name in shape.unused_columns:
        if name not in SIGNIFICANT_COLUMNS or is_empty(columns[name]):
            continue
        if name in PAIR_COLUMNS:
            raise UserError(f"this row has {name}, but not the other side of the pair.")
        if not repeats_dialogue(columns[name], example):
            raise make_ignored_column_error(name, columns, shape)
    if shape.name in ("text", "implicit prompt"):
        check_for_unknown_prompt_column(columns, shape, example)


def check_for_unknown_prompt_column(columns: Columns, shape: Shape, example: Example) -> None:
    """In a row with no prompt column, reject text that might be the prompt under an unknown name."""
    if example.kind == "messages" and example.prompt:
        return
    for name in shape.unused_columns:
        value = columns[name]
        is_text = isinstance(value, str | list) and not is_empty(value)
        if is_text and not METADATA_COLUMN.fullmatch(name) and not repeats_dialogue(value, example):
            raise make_ignored_column_error(name, columns, shape)


def make_ignored_column_error(name: str, columns: Columns, shape: Shape) -> UserError:
    return UserError(
        f"the column {name} would be ignored in a row of the {shape.name} shape. "
        f"Its columns are {', '.join(columns)}. {MAP_ROW_HINT}"
    )


def repeats_dialogue(value: Any, example: Example) -> bool:
    """Whether a column's `value` holds no text that `example` lacks."""
    contents = get_stripped_contents(example.prompt)
    for completion in example.completions:
        contents += get_stripped_contents(completion)

    value = parse_serialized_messages(value, "an unused column")
    if isinstance(value, str):
        if is_rendering_of(value, exclude_system_messages(example.prompt)):
            return True
        return any(value.strip() in content for content in contents)
    if isinstance(value, list):
        with suppress(UserError):
            return set(get_stripped_contents(parse_messages(value, "user"))) <= set(contents)
    return False
