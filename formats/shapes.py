"""Decide from a row's column names which columns hold its prompt and its completions."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from errors import UserError
from formats.messages import MAP_ROW_HINT


class PromptLayout(NamedTuple):
    name: str
    prompt_column: str
    context_columns: tuple[str, ...] = ()  # appended to the prompt, each after a blank line


# In order of precedence.
PROMPT_LAYOUTS = [
    PromptLayout("ShareGPT", "conversations"),
    PromptLayout("OpenAI preference", "input"),
    PromptLayout("Alpaca or Dolly", "instruction", ("input", "context")),
    PromptLayout("chat", "messages"),
    PromptLayout("prompt", "prompt", ("input", "context")),
    PromptLayout("question", "question", ("input", "context")),
    PromptLayout("input", "input"),
    PromptLayout("implicit prompt", "chosen"),
    PromptLayout("text", "text"),
    PromptLayout("problem", "problem", ("context",)),
    PromptLayout("query", "query", ("context",)),
]
PAIR_COLUMNS = ("chosen", "rejected")
OPENAI_PAIR_COLUMNS = ("preferred_output", "non_preferred_output")
COMPLETION_COLUMN_GROUPS = [PAIR_COLUMNS, OPENAI_PAIR_COLUMNS, ("completion",), ("output",), ("response",), ("answer",)]
COMPLETION_COLUMNS = set().union(*COMPLETION_COLUMN_GROUPS)
DIALOGUE_COLUMNS = ("messages", "conversations")  # these include the completion, as the last assistant turn
OPTIONAL_COLUMNS = ("system", "system_prompt", "history", "tools", "functions", "chat_template_kwargs")
# Ignoring one of these would change what a row trains, unless it only repeats the dialogue.
SIGNIFICANT_COLUMNS = set(
    "input context instruction question messages conversations prompt chosen rejected label kto_tag images image "
    "choices options documents passage".split()
)
KNOWN_COLUMNS = {*SIGNIFICANT_COLUMNS, *OPTIONAL_COLUMNS, *COMPLETION_COLUMNS, "text", "problem", "solution", "query"}
# In a row with no prompt column, any other text column might be its prompt or its role.
METADATA_COLUMN = re.compile(
    r"(.*[_ ])?(id|uuid|url|title|source|dataset|subset|split|category|topic|domain|lang|language|license|date|time"
    r"|timestamp|dump|path|hash|meta|metadata|model|author|score|rating|margin|count|index)s?|(score|rating)_.*|unnamed.*"
)


@dataclass(frozen=True)
class Shape:
    """The role of each of a row's columns."""

    name: str
    prompt_column: str
    context_columns: tuple[str, ...]
    completion_columns: tuple[str, ...]  # none, one, or chosen and rejected
    unused_columns: tuple[str, ...]


@lru_cache(maxsize=1024)
def detect_shape(columns: tuple[str, ...], prompt_only: bool = False) -> Shape:
    """`prompt_only`: the script samples its own completions, so ambiguous completion columns are no error."""
    for layout in PROMPT_LAYOUTS:
        if layout.prompt_column not in columns:
            continue
        completion_columns = find_completion_columns(layout, columns, prompt_only)
        if not accepts_completion_columns(layout, completion_columns):
            continue
        context_columns = tuple(column for column in layout.context_columns if column in columns)
        used_columns = {layout.prompt_column, *context_columns, *completion_columns, *OPTIONAL_COLUMNS}
        unused_columns = tuple(column for column in columns if column not in used_columns)
        return Shape(layout.name, layout.prompt_column, context_columns, completion_columns, unused_columns)
    raise UserError(f"the columns ({', '.join(columns)}) are in no known shape. {MAP_ROW_HINT}")


def find_completion_columns(layout: PromptLayout, columns: tuple[str, ...], prompt_only: bool) -> tuple[str, ...]:
    groups = [group for group in COMPLETION_COLUMN_GROUPS if set(group) <= set(columns)]
    if layout.name == "problem" and "solution" in columns:
        # In MATH-style data `solution` is the worked answer, and `answer` is only its final result.
        groups = [group for group in groups if group != ("answer",)]
        groups.append(("solution",))
    if not groups or (prompt_only and layout.name == "text"):
        return ()
    if len(groups) > 1 and len(groups[0]) == 1 and not prompt_only:
        raise UserError(f"both {groups[0][0]} and {groups[1][0]} could be the completion. {MAP_ROW_HINT}")
    return groups[0]


def accepts_completion_columns(layout: PromptLayout, completion_columns: tuple[str, ...]) -> bool:
    if layout.name == "OpenAI preference":
        return completion_columns == OPENAI_PAIR_COLUMNS
    if layout.name == "implicit prompt":
        return completion_columns == PAIR_COLUMNS
    if layout.name == "text":
        return not completion_columns
    return True
