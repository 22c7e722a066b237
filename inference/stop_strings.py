"""The `stop` setting: strings that end a completion. A string may span several tokens, or end inside one."""

from collections.abc import Callable, Sequence

from pretrained.tokenizer import Tokenizer


def make_stop_condition(stop: Sequence[str], tokenizer: Tokenizer) -> Callable[[list[int]], bool] | None:
    """The `is_stopped` argument of `generate_completions`, or None if there are no stop strings."""
    if not stop:
        return None
    # Every token has at least one byte. One more token is decoded, since a decoder may strip a leading space.
    window = 1 + max(len(string.encode()) for string in stop)

    def is_stopped(token_ids: list[int]) -> bool:
        tail = tokenizer.decode(token_ids[-window:], keep_special_tokens=True)
        return any(string in tail for string in stop)

    return is_stopped


def truncate_after_stop(text: str, stop: Sequence[str]) -> str:
    """Keep `text` up to the end of its first stop string, and drop the remainder of that string's last token."""
    ends = [text.index(string) + len(string) for string in stop if string in text]
    return text[: min(ends, default=len(text))]
