"""Special tokens, message builders and a data reader that the data tests share."""

from helpers import Config, make_tokenizer, write_jsonl

from data import load_chat, load_data
from formats.messages import make_message
from formats.template import CHATML

CHATML_SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
LLAMA_SPECIAL_TOKENS = ("<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>")
TEMPLATES = {  # the first special token is BOS and the last one ends a turn
    "llama3": LLAMA_SPECIAL_TOKENS,
    "llama3_1": LLAMA_SPECIAL_TOKENS,
    "llama3_2": LLAMA_SPECIAL_TOKENS,
    "qwen2_5": CHATML_SPECIAL_TOKENS,
    "qwen3": CHATML_SPECIAL_TOKENS,
    "smollm2": CHATML_SPECIAL_TOKENS,
    "mistral": ("<s>", "</s>"),
    "mistral_v2": ("<s>", "</s>"),
    "mistral_v3": ("<s>", "</s>"),
    "gemma": ("<bos>", "<start_of_turn>", "<end_of_turn>"),
    "phi3": ("<s>", "<|system|>", "<|user|>", "<|assistant|>", "<|end|>"),
    "phi3_5": ("<s>", "<|system|>", "<|user|>", "<|assistant|>", "<|end|>"),
}
TOOL = {
    "type": "function",
    "function": {"name": "look", "description": "SCHEMA", "parameters": {"type": "object", "properties": {}}},
}
TOOL_CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "look", "arguments": {"at": "x"}}}
TOOL_RESPONSE = make_message("tool", "REPLY") | {"tool_call_id": TOOL_CALL["id"]}
END = "<|im_end|>"


def make_dialogue(*texts):
    return [make_message(("user", "assistant")[i % 2], text) for i, text in enumerate(texts)]


def make_completion(text):
    return [make_message("assistant", text)]


def make_assistant_message(text, **keys):
    return make_message("assistant", text) | keys


def make_tool_row(tool_call=TOOL_CALL, call_text="", call_count=1):
    """A user turn, an assistant turn with tool calls, their responses, and the completion "FINAL"."""
    messages = make_dialogue("U")
    messages.append(make_assistant_message(call_text, tool_calls=[tool_call] * call_count))
    messages += [TOOL_RESPONSE] * call_count
    messages += make_completion("FINAL")
    return {"messages": messages, "tools": [TOOL]}


class DataReader:
    def __init__(self, directory):
        self.directory = directory
        self.set_tokenizer(CHATML_SPECIAL_TOKENS, CHATML)

    def set_tokenizer(self, special_tokens, template, **settings):
        self.hf_tokenizer = make_tokenizer(
            special_tokens, chat_template=template, bos_token=special_tokens[0], **settings
        )
        (self.directory / "tokenizer/chat_template.jinja").unlink(missing_ok=True)
        self.hf_tokenizer.save_pretrained(self.directory / "tokenizer")

    def load(self, data, kind="dialogues", **settings):
        if isinstance(data, list) and not isinstance(data[0], str):
            data = write_jsonl(self.directory / "rows.jsonl", data)
        self.cfg = Config(
            data=data if isinstance(data, list) else str(data), cache_dir=str(self.directory / "cache"), **settings
        )
        self.data, self.held_out = load_data(self.cfg, self.load_chat(), kind)
        return [answer for row in self.data.take() for answer in row.answers]

    def __call__(self, *args, **settings):
        """(the full text, the targets' text) of each sequence."""
        return [
            (self.hf_tokenizer.decode(ids), self.hf_tokenizer.decode(ids[is_target]))
            for ids, is_target in self.load(*args, **settings)
        ]

    def get_targets(self, *args, **settings):
        """The targets' text of each sequence."""
        return [targets for _, targets in self(*args, **settings)]

    def load_chat(self):
        """The chat renderer, with the settings of the last `load`."""
        return load_chat(self.cfg.replace(model=str(self.directory / "tokenizer")))

    def render_reference(self, messages, tools=None, **options):
        """transformers' text for a conversation."""
        return self.hf_tokenizer.apply_chat_template(messages, tools, tokenize=False, **options)

    def tokenize_reference(self, messages, tools=None, **options):
        """transformers' token ids for a conversation."""
        return self.hf_tokenizer.apply_chat_template(messages, tools, return_dict=False, **options)
