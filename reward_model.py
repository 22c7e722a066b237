"""A model as a reward function: a reward model of a family in model.py, or any transformers sequence classifier."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

import shard
from batch import Batch, answer_scores
from configurator import Config
from errors import UserError
from files import read_json
from formats.chat import ChatRenderer
from formats.messages import Message, append_completion
from formats.rows import Example
from ops import distributed
from packing import Row, Tokens, in_batches, plan_micro_batches
from pretrained.architecture import FAMILIES, strip_custom_prefix
from pretrained.hub import resolve_model_directory, split_revision
from pretrained.tokenizer import Tokenizer, load_tokenizer
from pretrained.weights import PretrainedWeights

Conversation = list[Message]
RewardFn = Callable[[list[Conversation], list[str], list[dict[str, Any]]], Sequence[float]]
CLASSIFIER_BATCH_SIZE = 16


def load_reward_model(cfg: Config, source: str, is_raw: bool) -> RewardFn:
    """`source` is name[:label]. `is_raw`: the policy continues plain text, so prompt and completion are one text."""
    name, _, label = source.partition(":")
    directory = resolve_model_directory(name, with_weights=False)
    config = strip_custom_prefix(read_json(directory / "config.json"))
    is_native = config.get("model_type") in FAMILIES and len(config.get("id2label", ())) == 1
    is_adapter = (directory / "adapter_config.json").exists()
    if is_native or is_adapter:
        return NativeRewardModel(cfg, name, is_raw)
    architectures = config.get("architectures") or ()
    if not any("SequenceClassification" in architecture for architecture in architectures):
        raise UserError(f"reward {name} is not a sequence classifier. train_reward.py makes one.")
    return HFClassifier(cfg, name, label, is_raw)


def tokenize_conversations(chat: ChatRenderer, conversations: list[Conversation], is_raw: bool) -> list[Tokens]:
    """With the reward model's own template and vocabulary. Each conversation ends with the completion."""
    rendered = []
    for messages in conversations:
        example = Example(messages[:-1], [], kind="strings" if is_raw else "messages")
        rendered.append(chat.render(example, messages[-1:]))
    return chat.tokenize(rendered)


class NativeRewardModel:
    """A model with one score, run by model.py. Each rank holds an unsharded copy in the compute dtype."""

    def __init__(self, cfg: Config, name: str, is_raw: bool) -> None:
        weights = PretrainedWeights(name, cfg.seed)
        if not weights.arch.scalar_head or not weights.has_tensor("score.weight"):
            raise UserError(f"reward {name} has no score head. train_reward.py makes one.")
        template = "none" if cfg.chat_template == "none" else "auto"
        self.chat = ChatRenderer(load_tokenizer(name), template, cfg.template_date)
        self.model = shard.build_model(cfg, weights, frozen=True, sharded=False)
        self.micro_batch_tokens = cfg.micro_batch_tokens
        self.is_raw = is_raw

    @torch.no_grad()
    def __call__(self, prompts: list[Conversation], completions: list[str], rows: list[dict[str, Any]]) -> list[float]:
        conversations = list(map(append_completion, prompts, completions))
        sequences = tokenize_conversations(self.chat, conversations, self.is_raw)
        token_rows = [Row(index, [tokens]) for index, tokens in enumerate(sequences)]
        (micro_batches,) = plan_micro_batches(token_rows, self.micro_batch_tokens, 1)  # for this rank alone
        scores = np.zeros(len(sequences))
        for micro_batch in micro_batches:
            indices = [row.index for row in micro_batch]
            scores[indices] = answer_scores(self.model, Batch(micro_batch, self.model.device)).tolist()
        return scores.tolist()


class HFClassifier:
    """Any other architecture, run by transformers. The score is its only logit, or the probability of `label`."""

    def __init__(self, cfg: Config, name: str, label: str, is_raw: bool) -> None:
        try:
            import transformers
        except ImportError:
            raise UserError(f"reward {name} needs transformers. Run `pip install transformers`.") from None
        transformers.utils.logging.disable_progress_bar()
        repo_id, revision = split_revision(name)
        config = transformers.AutoConfig.from_pretrained(repo_id, revision=revision)
        self.label_index = find_label_index(name, label, config.id2label)
        self.configured_pad_id = getattr(config.get_text_config(), "pad_token_id", None)
        self.is_raw = is_raw

        model_class = transformers.AutoModelForSequenceClassification
        model = model_class.from_pretrained(repo_id, revision=revision, dtype=getattr(torch, cfg.dtype))
        self.model = model.to(distributed.get_device()).eval()

        # Truncation removes the start of the prompt, never the completion.
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(repo_id, revision=revision, truncation_side="left")
        max_positions = getattr(config, "max_position_embeddings", None) or cfg.max_len
        self.max_length = min(self.tokenizer.model_max_length, max_positions)
        self.chat = None
        if self.tokenizer.chat_template:
            tokenizer_config = self.tokenizer.special_tokens_map | {"chat_template": self.tokenizer.chat_template}
            tokenizer = Tokenizer(self.tokenizer.backend_tokenizer.to_str(), tokenizer_config)
            self.chat = ChatRenderer(tokenizer, "auto", cfg.template_date)

    def __call__(self, prompts: list[Conversation], completions: list[str], rows: list[dict[str, Any]]) -> list[float]:
        sequences = self.encode_conversations(list(map(append_completion, prompts, completions)))
        order = sorted(range(len(sequences)), key=lambda index: len(sequences[index]))  # to minimise padding
        scores = np.zeros(len(sequences))
        for indices in in_batches(order, CLASSIFIER_BATCH_SIZE):
            scores[indices] = self.score_sequences([sequences[index] for index in indices])
        return scores.tolist()

    def encode_conversations(self, conversations: list[Conversation]) -> list[list[int]]:
        if self.chat:
            sequences = tokenize_conversations(self.chat, conversations, self.is_raw)
            return [tokens.ids[-self.max_length :].tolist() for tokens in sequences]
        separator = "" if self.is_raw else "\n\n"
        texts = []
        for messages in conversations:
            texts.append(separator.join(message["content"] for message in messages))
        encoded = self.tokenizer(texts, truncation=True, max_length=self.max_length, split_special_tokens=True)
        return encoded["input_ids"]

    def choose_pad_id(self, sequences: list[list[int]]) -> int:
        """A decoder is scored at its last token that is not padding, so an id chosen here must end no sequence."""
        if self.configured_pad_id is not None:
            return self.configured_pad_id
        last_ids = {ids[-1] for ids in sequences}
        candidates = itertools.chain([self.tokenizer.pad_token_id], itertools.count())
        return next(pad_id for pad_id in candidates if pad_id is not None and pad_id not in last_ids)

    @torch.no_grad()
    def score_sequences(self, sequences: list[list[int]]) -> list[float]:
        pad_id = self.choose_pad_id(sequences)
        self.model.config.get_text_config().pad_token_id = pad_id
        padded = pad_sequence([torch.tensor(ids) for ids in sequences], batch_first=True, padding_value=-1)
        padded = padded.to(self.model.device)
        attention_mask = padded >= 0
        output = self.model(input_ids=padded.where(attention_mask, pad_id), attention_mask=attention_mask.long())
        logits = output.logits.double()
        if self.label_index is None:
            return logits[:, 0].tolist()
        return logits.softmax(-1)[:, self.label_index].tolist()


def find_label_index(name: str, label: str, id2label: dict[int, str]) -> int | None:
    """None for a classifier with a single logit."""
    indices = {text: int(index) for index, text in id2label.items()}
    if len(indices) == 1:
        return None
    if label not in indices:
        labels = list(indices)
        raise UserError(f"reward {name} has the labels {', '.join(labels)}. Name one, as in {name}:{labels[-1]}.")
    return indices[label]
