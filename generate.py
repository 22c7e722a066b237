"""Generate text with a model.

    python generate.py --model=out/dpo/final                                   # an interactive chat
    python generate.py --model=out/dpo/final --prompt="Why is the sky blue?"
    python generate.py --model=out/dpo/final --data=prompts.jsonl > completions.jsonl

--data is any data file, or a .txt file with one prompt per line.
"""

import json
import sys

import numpy as np

import shard
from configurator import Args, Sampling, get_cli_args, load_config, setting
from data import Dataset, load_chat, prepare_dataset
from errors import UserError, escape_control_characters
from formats.chat import ChatRenderer
from formats.messages import Message, make_message
from formats.rows import Example
from inference.engine import sample
from inference.inference_model import convert_for_inference
from inference.sequence import Request
from inference.stop_strings import make_stop_condition, truncate_after_stop
from model import Transformer
from ops.distributed import get_rank, init_distributed, world_size
from ops.hardware import get_hardware
from pretrained.weights import read_config
from reference import open_language_model
from run.memory_plan import resolve_auto_settings


class Settings(Sampling):
    section, rows = "generate", "prompts"
    unused = ("eval_data", "eval_fraction", "split_seed", "show_samples")
    prompt: str = setting("", "a single prompt to complete")
    num_samples: int = setting(1, "completions per prompt", gt=0)

    @property
    def reads_data(self) -> bool:
        return bool(self.data) and not self.prompt

    def get_ignored_settings(self) -> dict[str, str]:
        ignored = super().get_ignored_settings()
        if not self.reads_data:
            ignored |= dict.fromkeys(("data", "max_len"), "it is for a file of prompts, given without --prompt")
        return ignored

    def check(self) -> None:
        super().check()
        is_interactive = not self.data and not self.prompt
        if self.num_samples > 1 and (self.temperature == 0 or is_interactive):
            raise UserError("num_samples above 1 needs --prompt or --data, and a temperature above 0.")


def stream_completion(
    cfg: Sampling, model: Transformer, chat: ChatRenderer, messages: list[Message], sample_index: int = 0
) -> str:
    """Print the completion as it is decoded, and return its text."""
    prompt_ids = chat.prompt_ids(Example(messages, [], kind="strings" if len(messages) == 1 else "messages"))
    printed_text = ""

    def print_new_text(token_ids: np.ndarray) -> None:
        nonlocal printed_text
        text = truncate_after_stop(chat.tokenizer.decode(token_ids), cfg.stop)
        text = text.rstrip("\ufffd")  # the rest of that character is in the next token
        print(escape_control_characters(text[len(printed_text) :]), end="", flush=True)
        printed_text = text

    request = Request(prompt_ids, (len(messages), sample_index))
    sample(cfg, model, [request], chat.stop_ids, print_new_text, make_stop_condition(cfg.stop, chat.tokenizer))
    print()
    return printed_text


def complete_dataset(cfg: Settings, model: Transformer, chat: ChatRenderer, dataset: Dataset) -> None:
    """Print one JSON line per completion."""
    print(f"{dataset.name}: {dataset.summary()}", file=sys.stderr)
    rows = dataset.take()
    requests = [Request(row.prompt_ids, (row.index, i)) for row in rows for i in range(cfg.num_samples)]
    completions = sample(cfg, model, requests, chat.stop_ids, is_stopped=make_stop_condition(cfg.stop, chat.tokenizer))
    if get_rank() > 0:
        return
    for i, token_ids in enumerate(completions):
        prompt = rows[i // cfg.num_samples].record["prompt"]
        text = truncate_after_stop(chat.tokenizer.decode(token_ids), cfg.stop)
        print(json.dumps({"prompt": prompt, "completion": [make_message("assistant", text)]}))


def run_chat(cfg: Settings, model: Transformer, chat: ChatRenderer) -> None:
    """An empty line ends it."""
    messages: list[Message] = []
    try:
        for text in iter(lambda: input("> "), ""):
            if not chat.wraps_strings:  # raw text has no history
                messages = []
            messages.append(make_message("user", text))
            messages.append(make_message("assistant", stream_completion(cfg, model, chat, messages)))
    except (EOFError, KeyboardInterrupt):
        print()


def main(args: Args | None = None) -> None:
    cfg = load_config(Settings, get_cli_args() if args is None else args)
    init_distributed()
    if world_size() > 1 and not cfg.reads_data:
        raise UserError("several ranks need --data. For a chat or a single prompt, run one process.")
    read_config(cfg.model)  # refuse an unsupported model before reading the data
    chat = load_chat(cfg)
    dataset = prepare_dataset(cfg.data, cfg, chat, "prompts") if cfg.reads_data else None

    weights = open_language_model(cfg, cfg.model)
    cfg = resolve_auto_settings(cfg, weights.arch, get_hardware())
    model = shard.build_model(cfg, weights)
    max_batch_size = len(dataset) * cfg.num_samples if dataset else 1  # --prompt decodes its samples one at a time
    convert_for_inference(cfg, model, max_batch_size)

    if dataset:
        complete_dataset(cfg, model, chat, dataset)
    elif cfg.prompt:
        for sample_index in range(cfg.num_samples):
            if sample_index > 0:
                print("---")
            stream_completion(cfg, model, chat, [make_message("user", cfg.prompt)], sample_index)
    else:
        run_chat(cfg, model, chat)


if __name__ == "__main__":
    main()
