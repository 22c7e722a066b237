"""Convert an Example to token ids and a loss mask, through a chat template or as raw text."""

import bisect
import itertools
import json
from collections.abc import Sequence
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from errors import UserError
from files import compute_hash
from formats.messages import MAP_ROW_HINT, NORMALIZED_KEYS, Message
from formats.rows import Example
from formats.template import CHATML, THINK_TAG, Span, Template, inline_reasoning
from packing import Tokens, common_prefix_length
from pretrained.tokenizer import ESCAPE_SENTINEL, Tokenizer, escape_matches

MAX_MARKUP_LIKE_LENGTH = 32  # text this short may also occur in a template's markup


class Rendered(NamedTuple):
    text: str
    target_spans: list[Span]  # the loss mask covers each span's content and its stop token
    bos: str = ""  # the start of `text`, if the tokenizer would add it after tokenising the rest
    drops_prior_reasoning: bool = False  # as the template also does when the model is served


class ChatRenderer:
    def __init__(
        self, tokenizer: Tokenizer, chat_template: str = "auto", date: str = "", variables: dict[str, Any] | None = None
    ) -> None:
        self.tokenizer = tokenizer
        self.date = parse_template_date(date)
        self.variables = variables or {}
        self.is_template_disabled = chat_template == "none"  # special tokens in the data are then read as such
        source = read_template_source(tokenizer, chat_template)
        self.wraps_strings = bool(source) and not self.is_template_disabled
        self.default_source = source if self.wraps_strings else build_fallback_template(tokenizer)
        self.tool_source = self.default_source
        if chat_template == "auto" and tokenizer.config.get("tool_template"):
            self.tool_source = tokenizer.config["tool_template"]

        self.get_template = lru_cache(maxsize=256)(self.build_template)
        self.template = self.get_template(False, "{}")
        for name in self.variables:
            if name not in self.default_source + self.tool_source:
                raise UserError(f"chat_template_kwargs: the chat template has no variable {name}.")
        tokenizer.skipped_token_ids = set(self.template.reserved_token_ids.values())
        self.special_ids = set(tokenizer.special_token_ids.values())
        self.end_of_turn = tokenizer.special_token_ids[self.template.end_of_turn]
        self.stop_ids = list(tokenizer.eos_ids)
        if not self.is_template_disabled and self.end_of_turn not in self.stop_ids:
            self.stop_ids.append(self.end_of_turn)

    def build_template(self, has_tools: bool, row_variables_json: str) -> Template:
        source = self.tool_source if has_tools else self.default_source
        return Template(source, self.tokenizer, self.date, self.variables | json.loads(row_variables_json))

    def digest(self) -> str:
        sources = (self.default_source, self.tool_source)
        date = self.date.date() if "strftime_now" in "".join(sources) else None
        modes = (self.wraps_strings, self.is_template_disabled)
        return compute_hash(self.tokenizer.digest(), sources, self.variables, *modes, date)

    def is_raw(self, example: Example) -> bool:
        """Whether `example` is concatenated as plain text, with no template."""
        if self.is_template_disabled or example.kind == "text":
            return True
        return example.kind == "strings" and not self.wraps_strings

    def prompt_ids(self, example: Example) -> np.ndarray:
        return self.tokenize([self.render(example, None)])[0].ids

    def render(self, example: Example, completion: list[Message] | None, train_on_history: bool = False) -> Rendered:
        """Render the prompt and `completion`, or with None the prompt to sample from.

        `train_on_history`: the assistant turns within the prompt are targets too.
        """
        variables_json = json.dumps(example.template_variables) if example.template_variables else "{}"
        template = self.get_template(bool(example.tools), variables_json)
        check_message_keys(example.prompt + (completion or []), template)
        if example.is_from_dataset and not self.is_template_disabled:
            if template.is_already_rendered(join_contents(example.prompt[-1:]), join_contents(completion or [])):
                raise UserError('this row is already rendered with a chat template. Set chat_template="none".')
            if completion:
                completion = [self.strip_stop_token(message) for message in completion]
        if self.is_raw(example):
            return self.render_raw(example, completion)

        prompt = [self.strip_stop_token(message) for message in example.prompt]
        if completion is not None:
            first_target_turn = 0 if train_on_history else len(prompt)
            return render_dialogue(template, prompt + completion, example.tools, first_target_turn)
        if example.prefill:
            text = template.render_prefill(prompt, example.prefill, example.tools)
            if find_lost_text(example.prefill, text, allow_repeats=True):
                raise UserError("the chat template would drop or change a part of this prompt's prefill.")
        else:
            text = template.render(prompt, example.tools, add_generation_prompt=True)
        check_prompt_rendered(prompt, text, template)
        return Rendered(text, [])

    def strip_stop_token(self, message: Message) -> Message:
        """An assistant turn that already ends with the end-of-turn token or EOS would get a second one."""
        if message["role"] != "assistant":
            return message
        content = message["content"].rstrip()
        for stop_token in (self.template.end_of_turn, self.tokenizer.eos):
            if stop_token and content.endswith(stop_token):
                return message | {"content": content.removesuffix(stop_token)}
        return message

    def render_raw(self, example: Example, completion: list[Message] | None) -> Rendered:
        """Concatenate BOS, the prompt, the completion and EOS."""
        check_raw_example(example, completion or [])
        prompt_text = join_contents(example.prompt)
        if example.prefill:
            prompt_text += example.prefill["content"]
        completion_text = join_contents(completion or [])
        bos = self.tokenizer.raw_prefix
        reserved_pattern = self.template.reserved_token_pattern
        if not self.is_template_disabled:
            prompt_text = escape_matches(reserved_pattern, prompt_text.removeprefix(bos))
            if not prompt_text:
                completion_text = completion_text.removeprefix(bos)
            completion_text = escape_matches(reserved_pattern, completion_text)
        if (prompt_text + completion_text).startswith(bos):
            bos = ""
        prompt_text = bos + prompt_text
        if completion is None:
            return Rendered(prompt_text, [], bos)

        stop_token = self.tokenizer.eos
        matches = list(reserved_pattern.finditer(completion_text))
        if matches and not completion_text[matches[-1].end() :].strip():  # the completion has its own stop token
            stop_token = matches[-1][0]
            completion_text = completion_text[: matches[-1].start()]
        text = prompt_text + completion_text
        spans = [(len(prompt_text), len(text))] if completion[0].get("weight", 1) else []
        return Rendered(text + stop_token, spans, bos)

    def tokenize(self, rendered: Sequence[Rendered]) -> list[Tokens]:
        """Texts are split into segments at special tokens, so that a segment that they share is tokenised once."""
        segmented = [self.split_segments(sequence) for sequence in rendered]
        distinct_texts: dict[str, None] = {}
        for segments, boundaries in segmented:
            distinct_texts.update(dict.fromkeys(segments))
            distinct_texts.update(dict.fromkeys(prefix for _, prefix in boundaries))
        encoded = self.tokenizer.encode(list(distinct_texts))
        ids_by_text = {text: np.array(ids, np.int32) for text, ids in zip(distinct_texts, encoded, strict=True)}
        return [self.join_segments(segments, boundaries, ids_by_text) for segments, boundaries in segmented]

    def split_segments(self, rendered: Rendered) -> tuple[list[str], list[tuple[int, str]]]:
        """Return the segments, and for both ends of each span its segment's index and that segment's text before it."""
        text = rendered.text
        token_starts = [match.start() for match in self.tokenizer.segment_start_pattern.finditer(text)]
        starts = sorted({0, len(rendered.bos), *token_starts})
        segments = [text[start:end] for start, end in itertools.pairwise([*starts, len(text)])]
        boundaries = []
        for offset in itertools.chain.from_iterable(rendered.target_spans):
            segment_index = bisect.bisect_right(starts, offset) - 1
            boundaries.append((segment_index, text[starts[segment_index] : offset]))
        return segments, boundaries

    def join_segments(
        self, segments: list[str], boundaries: list[tuple[int, str]], ids_by_text: dict[str, np.ndarray]
    ) -> Tokens:
        segment_ids = [ids_by_text[segment] for segment in segments]
        segment_starts = [0, *itertools.accumulate(map(len, segment_ids))]
        ids = np.concatenate(segment_ids)
        positions = []
        for segment_index, prefix in boundaries:
            position = segment_starts[segment_index]
            if prefix:  # a token that straddles the boundary is not among the prefix's tokens, so it is a target
                position += common_prefix_length(ids_by_text[prefix], segment_ids[segment_index])
            positions.append(position)

        loss_mask = np.zeros(len(ids), bool)
        for first, last in zip(positions[::2], positions[1::2], strict=True):
            while last < len(ids) and ids[last] not in self.special_ids:  # a stop token with lstrip=True
                last += 1
            loss_mask[max(first, 1) : last + 1] = True
        return Tokens(ids, loss_mask)


def parse_template_date(date: str) -> datetime:
    try:
        return datetime.fromisoformat(date) if date else datetime.today()
    except ValueError:
        raise UserError(f"template_date must be YYYY-MM-DD, not {date}.") from None


def read_template_source(tokenizer: Tokenizer, chat_template: str) -> str:
    if chat_template in ("auto", "none"):
        return tokenizer.config.get("chat_template") or ""
    if not Path(chat_template).is_file():
        raise UserError(f'chat_template must be "auto", "none" or a file, and {chat_template} is not a file.')
    return Path(chat_template).read_text(encoding="utf-8-sig")


def build_fallback_template(tokenizer: Tokenizer) -> str:
    """ChatML, for a model without a template. If the vocabulary has no <|im_end|>, turns end with EOS."""
    if not tokenizer.eos:
        raise UserError("the model's tokenizer_config.json names no eos_token.")
    source = CHATML
    if "<|im_end|>" not in tokenizer.special_token_ids:
        source = source.replace("<|im_end|>", "{{ eos_token }}")
    if tokenizer.raw_prefix:
        source = "{{ bos_token }}" + source
    return source


def join_contents(messages: list[Message]) -> str:
    return "".join([message["content"] for message in messages])


def unescape_text(text: str) -> str:
    return text.replace(ESCAPE_SENTINEL, "")


def check_message_keys(messages: list[Message], template: Template) -> None:
    """Reject a key that neither this project nor the template reads, since it could change what a message trains."""
    for message in messages:
        for key in message:
            if key not in NORMALIZED_KEYS and key not in template.readable_keys:
                raise UserError(f"a message has the key {str(key)[:40]!r}, which would be ignored. {MAP_ROW_HINT}")


def check_raw_example(example: Example, completion: list[Message]) -> None:
    has_structure = any("tool_calls" in message or "reasoning_content" in message for message in completion)
    if len(example.prompt) > 1 or len(completion) > 1 or example.tools or has_structure:
        raise UserError('chat_template="none" takes one prompt and one completion, but this row has more.')


def render_dialogue(template: Template, messages: list[Message], tools: Any, first_target_turn: int) -> Rendered:
    """Render a complete conversation. The assistant turns from index `first_target_turn` on are its targets."""
    text = template.render(messages, tools)
    check_prompt_rendered(messages, text, template)
    assistant_indices = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    spans = template.find_assistant_spans(text)
    if len(spans) != len(assistant_indices):
        raise UserError(
            f"the chat template rendered {len(spans)} of this row's {len(assistant_indices)} assistant turns."
        )

    target_spans: list[Span] = []
    drops_prior_reasoning = False
    for index, (start, end) in zip(assistant_indices, spans, strict=True):
        message = messages[index]
        if index < first_target_turn or not message.get("weight", 1):
            continue
        lost_text = find_lost_text(message, text[start:end])
        if lost_text:
            if index < assistant_indices[-1] and not find_lost_text(remove_reasoning(message), text[start:end]):
                drops_prior_reasoning = True
            elif index == len(messages) - 1 and "</think>" in template.source and "tool_calls" not in message:
                prompt, completion = render_with_generation_prompt(template, messages, tools, target_spans)
                target_spans.append((len(prompt), len(prompt + completion)))
                return Rendered(prompt + completion + text[end:], target_spans, "", drops_prior_reasoning)
            else:
                raise UserError(
                    f"the chat template would drop, change or repeat a part of an assistant turn ({lost_text[:60]!r}). "
                    "Use another chat_template, or remove that part with map_row."
                )
        target_spans.append((start, end))
    return Rendered(text, target_spans, "", drops_prior_reasoning)


def render_with_generation_prompt(
    template: Template, messages: list[Message], tools: Any, earlier_spans: list[Span]
) -> tuple[str, str]:
    """For a template that drops even the last turn's reasoning: return the served prompt, and the text to follow it."""
    prompt = template.render(messages[:-1], tools, add_generation_prompt=True)
    completion = template.escape_value(inline_reasoning(messages[-1])["content"])
    if prompt.rstrip().endswith("<think>"):
        return prompt, completion.lstrip().removeprefix("<think>").lstrip()
    if prompt.rstrip().endswith("</think>") or not set(earlier_spans) <= set(template.find_assistant_spans(prompt)):
        raise UserError("this completion has reasoning, which the chat template cannot render. Is thinking disabled?")
    return prompt, completion


def remove_reasoning(message: Message) -> Message:
    return message | {"content": message["content"].rpartition("</think>")[2], "reasoning_content": ""}


def find_lost_text(message: Message, rendered_text: str, allow_repeats: bool = False) -> str:
    """Return the first part of an assistant message that `rendered_text` drops or repeats, or ""."""
    if rendered_text == message["content"] and len(message) == 2:
        return ""
    rendered_text = unescape_text(rendered_text)
    parts = [message.get("reasoning_content", ""), *THINK_TAG.split(message["content"])]
    parts = [unescape_text(part).strip() for part in parts]
    parts += [call["function"]["name"] for call in message.get("tool_calls", ())]
    for part in filter(None, parts):
        surplus = rendered_text.count(part) - sum(other.count(part) for other in parts)
        may_repeat = allow_repeats or len(part) <= MAX_MARKUP_LIKE_LENGTH or "tool_calls" in message
        if surplus < 0 or (surplus > 0 and not may_repeat):
            return part
    return ""


def check_prompt_rendered(messages: list[Message], text: str, template: Template) -> None:
    """Check that `text` holds every user, system and environment turn, apart from the template's own directives."""
    text = unescape_text(text)
    position = 0
    for message in messages:
        if message["role"] in ("assistant", "tool"):
            continue
        content = unescape_text(message["content"]).strip()
        start = position if message["role"] == "user" else 0  # some templates move the system prompt
        index = text.find(content, start)
        if index >= 0:
            if message["role"] == "user":
                position = index
        elif any(text.find(part.strip(), start) < 0 for part in template.literal_pattern.split(content)):
            raise UserError(f"the chat template would drop or change a {message['role']} turn ({content[:60]!r}).")
