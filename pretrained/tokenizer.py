"""Text to token ids and back, from a tokenizer.json or from Meta's tiktoken file.

A special token in a user's text must stay text. `escape_matches` inserts ESCAPE_SENTINEL into it, and the normalizer
removes the sentinel after special tokens have been matched and before the remaining text is tokenised.
"""

import base64
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from errors import UserError
from files import compute_hash, read_json
from pretrained.hub import TOKENIZER_FILES, read_base_model_name, resolve_model_directory

ESCAPE_SENTINEL = "\ufdd0"  # a noncharacter: Unicode reserves it for a program's internal use
LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3_SPECIAL_TOKENS = (
    "begin_of_text end_of_text reserved_special_token_0 reserved_special_token_1 finetune_right_pad_id "
    "reserved_special_token_2 start_header_id end_header_id eom_id eot_id python_tag"
).split() + [f"reserved_special_token_{i}" for i in range(3, 248)]
LLAMA3_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{{ m.content | trim }}"
    "<|eot_id|>{% endfor %}{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)


def compile_alternatives(strings: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that matches the longest of `strings`, or nothing if there are none."""
    longest_first = sorted(strings, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def escape_matches(pattern: re.Pattern[str], text: str) -> str:
    """Insert ESCAPE_SENTINEL after the first character of each match of `pattern`."""
    return pattern.sub(lambda match: match[0][0] + ESCAPE_SENTINEL + match[0][1:], text)


class Tokenizer:
    def __init__(self, definition: str, config: dict[str, Any], eos_ids: Sequence[int] = ()) -> None:
        """`definition` is a tokenizer.json, `config` a tokenizer_config.json, and `eos_ids` the model's stop ids."""
        self.definition = definition
        self.config = config
        self.files: dict[str, bytes] = {}  # the source files, which an export copies
        self.tiktoken: Any = None  # if set, it encodes instead of the backend
        self.backend = build_backend(definition, config)
        self.special_tokens_map = get_special_tokens_map(config)

        special_tokens = register_special_tokens(self.backend, self.special_tokens_map)
        self.special_token_ids = {token.content: token_id for token_id, token in special_tokens.items()}
        self.special_token_pattern = compile_alternatives(self.special_token_ids)
        # Tokenisation restarts at a special token, unless that token strips the whitespace before it.
        segment_starts = [token.content for token in special_tokens.values() if not token.lstrip]
        self.segment_start_pattern = compile_alternatives(segment_starts)
        self.skipped_token_ids = set(special_tokens)  # by decode; a ChatRenderer narrows this to its template's markup
        add_sentinel_normalizer(self.backend)

        self.eos: str = self.special_tokens_map.get("eos_token", "")
        if not self.eos and eos_ids:
            self.eos = self.backend.id_to_token(eos_ids[0]) or ""
        if self.eos in self.special_token_ids:
            eos_ids = [*eos_ids, self.special_token_ids[self.eos]]
        self.eos_ids = list(dict.fromkeys(eos_ids))

        bos = self.special_tokens_map.get("bos_token", "")
        adds_bos = self.backend.encode("a").tokens[0] == bos or config.get("add_bos_token")
        self.raw_prefix = bos if adds_bos else ""  # starts a text that has no chat template

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Match the special tokens in `texts`, and add none."""
        if self.tiktoken:
            return [self.encode_with_tiktoken(text) for text in texts]
        return [encoding.ids for encoding in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_with_tiktoken(self, text: str) -> list[int]:
        ids = []
        for part in re.split(f"({self.special_token_pattern.pattern})", text):
            if part in self.special_token_ids:
                ids.append(self.special_token_ids[part])
            else:
                ids += self.tiktoken.encode_ordinary(part.replace(ESCAPE_SENTINEL, ""))
        return ids

    def decode(self, ids: Iterable[int], keep_special_tokens: bool = False) -> str:
        kept_ids = [int(token_id) for token_id in ids if keep_special_tokens or token_id not in self.skipped_token_ids]
        return self.backend.decode(kept_ids, skip_special_tokens=False)

    def digest(self) -> str:
        return compute_hash(self.definition, self.config, self.eos_ids, self.raw_prefix)


def build_backend(definition: str, config: dict[str, Any]) -> tokenizers.Tokenizer:
    """Load tokenizer.json, and override it with tokenizer_config.json as transformers does."""
    backend = tokenizers.Tokenizer.from_str(definition)
    backend.no_padding()
    backend.no_truncation()
    add_config_tokens(backend, config.get("added_tokens_decoder", {}))
    if str(config.get("tokenizer_class")).startswith("LlamaTokenizer") and backend.token_to_id("▁") is not None:
        prepend_scheme = "first"
        if config.get("add_prefix_space") is False:
            prepend_scheme = "never"
        elif config.get("legacy"):
            prepend_scheme = "always"
        backend.normalizer = normalizers.Sequence([])
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prepend_scheme, split=False)
    return backend


def add_config_tokens(backend: tokenizers.Tokenizer, tokens_by_id: dict[str, Any]) -> None:
    known_tokens = {token.content for token in backend.get_added_tokens_decoder().values()}
    for expected_id in sorted(tokens_by_id, key=int):
        options = {key: value for key, value in tokens_by_id[expected_id].items() if key != "__type"}
        content = options["content"]
        if content in known_tokens:
            continue
        backend.add_tokens([tokenizers.AddedToken(**options)])
        actual_id = backend.token_to_id(content)
        if actual_id != int(expected_id):
            raise UserError(f"tokenizer_config.json gives {content} the id {expected_id}, not {actual_id}.")


def get_special_tokens_map(config: dict[str, Any]) -> dict[str, str]:
    """Return bos_token and the like, as templates receive them."""
    tokens = {}
    for name, value in config.items():
        if name.endswith("_token") and isinstance(value, str | dict):
            tokens[name] = value["content"] if isinstance(value, dict) else value
    return tokens


def register_special_tokens(backend: tokenizers.Tokenizer, special_tokens_map: dict[str, str]) -> dict[int, Any]:
    """Return the special tokens by id, and make `backend` match them before it removes ESCAPE_SENTINEL."""
    special_tokens = {}
    added_tokens: dict[int, Any] = backend.get_added_tokens_decoder()  # the stubs omit the setter of `normalized`
    for token_id, token in added_tokens.items():
        if token.special or token.content in special_tokens_map.values():
            special_tokens[token_id] = token
            if token.normalized:
                token.normalized = False
                backend.add_special_tokens([token])
    return special_tokens


def add_sentinel_normalizer(backend: tokenizers.Tokenizer) -> None:
    steps = [normalizers.Replace(ESCAPE_SENTINEL, ""), backend.normalizer]
    backend.normalizer = normalizers.Sequence(list(filter(None, steps)))


def load_tokenizer(model: str) -> Tokenizer:
    directory = resolve_model_directory(model, with_weights=False)
    base_model = read_base_model_name(directory)
    if not (directory / "tokenizer.json").exists():
        if base_model:
            return load_tokenizer(base_model)
        if (directory / "params.json").exists() and (directory / "tokenizer.model").exists():
            return load_tiktoken(directory / "tokenizer.model")
        raise UserError(f"{model} has no tokenizer.json. transformers' tokenizer.save_pretrained writes one.")

    files = {}
    for pattern in TOKENIZER_FILES:
        for path in directory.glob(pattern):
            files[str(path.relative_to(directory))] = path.read_bytes()
    config = read_json(directory / "special_tokens_map.json") | read_json(directory / "tokenizer_config.json")
    templates = collect_templates(config.pop("chat_template", None), files)
    config |= {"chat_template": templates.get("default"), "tool_template": templates.get("tool_use")}
    eos_ids = read_eos_ids(directory)
    if base_model:
        eos_ids += read_eos_ids(resolve_model_directory(base_model, with_weights=False))
    tokenizer = Tokenizer(files["tokenizer.json"].decode(), config, eos_ids)
    tokenizer.files = files
    return tokenizer


def collect_templates(config_templates: Any, files: dict[str, bytes]) -> dict[str, Any]:
    """Return the chat templates by name. Template files take precedence over tokenizer_config.json."""
    templates = {Path(name).stem: content.decode() for name, content in files.items() if name.endswith(".jinja")}
    if "chat_template" in templates:
        templates["default"] = templates.pop("chat_template")
    if templates:
        return templates
    if isinstance(config_templates, list):
        return {entry["name"]: entry["template"] for entry in config_templates}
    return {"default": config_templates}


def read_eos_ids(directory: Path) -> list[int]:
    eos_ids = []
    for name in ("generation_config.json", "config.json"):
        config = read_json(directory / name)
        value = (config.get("text_config", {}) | config).get("eos_token_id")
        if isinstance(value, int):
            eos_ids.append(value)
        elif value:
            eos_ids += value
    return eos_ids


def load_tiktoken(path: Path) -> Tokenizer:
    """Load Meta's Llama 3 rank file. tiktoken encodes; an equivalent tokenizer.json decodes, and is exported."""
    import tiktoken

    try:  # tiktoken's own loader caches a file by its path alone
        ranks = {base64.b64decode(token): int(rank) for token, rank in map(bytes.split, path.read_bytes().splitlines())}
    except ValueError:
        raise UserError(f"{path} is not a Llama 3 tiktoken file. For Llama 2, use its Hugging Face model.") from None
    backend = tokenizers.Tokenizer(convert_ranks_to_bpe(ranks))
    word_splitter = pre_tokenizers.Split(tokenizers.Regex(LLAMA3_PATTERN), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([word_splitter, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([f"<|{name}|>" for name in LLAMA3_SPECIAL_TOKENS])
    bos = "<|begin_of_text|>"
    backend.post_processor = processors.TemplateProcessing(single=f"{bos} $A", special_tokens=[(bos, len(ranks))])

    config = {"bos_token": bos, "eos_token": "<|end_of_text|>", "chat_template": LLAMA3_TEMPLATE}
    tokenizer = Tokenizer(backend.to_str(), config | {"tokenizer_class": "PreTrainedTokenizerFast"})
    tokenizer.files = {
        "tokenizer.json": tokenizer.definition.encode(),
        "tokenizer_config.json": json.dumps(tokenizer.config).encode(),
    }
    tokenizer.tiktoken = tiktoken.Encoding(path.name, pat_str=LLAMA3_PATTERN, mergeable_ranks=ranks, special_tokens={})
    return tokenizer


def convert_ranks_to_bpe(ranks: dict[bytes, int]) -> models.BPE:
    # Byte-level BPE represents each byte as one printable character.
    printable_bytes = {*range(33, 127), *range(161, 173), *range(174, 256)}
    other_bytes = sorted(set(range(256)) - printable_bytes)
    code_points = {byte: 256 + index for index, byte in enumerate(other_bytes)}
    vocabulary = {token.decode("latin-1").translate(code_points): rank for token, rank in ranks.items()}
    merges = []
    for token in vocabulary:
        for index in range(1, len(token)):
            if token[:index] in vocabulary and token[index:] in vocabulary:
                merges.append((token[:index], token[index:]))
    merges.sort(key=lambda pair: (vocabulary[pair[0] + pair[1]], vocabulary[pair[0]], vocabulary[pair[1]]))
    return models.BPE(vocabulary, merges, ignore_merges=True)
