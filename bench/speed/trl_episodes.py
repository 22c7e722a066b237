"""Episodes for TRL's GRPOTrainer, as a `rollout_func` that runs the same generators as nanoalign.

TRL's own loop, for `tools` and `environment_factory`, prefills every episode's whole history at each turn. This one
prefills a prompt once for all of its samples, and keeps the KV cache between turns. As in TRL's, the episodes advance
in lockstep, a turn's tool calls run concurrently, and each episode is trained on as one sequence with a loss mask.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from bench.rows import JsonRow
from bench.speed.episodes import Episode, Messages
from packing import in_batches

EpisodeFunction = Callable[[Messages, JsonRow], Episode]
PLACEHOLDER_REPLY = "PLACEHOLDER"


class EpisodeBatch:
    """The token ids of one prompt's episodes. Each tensor is [samples, tokens], with padding between the turns."""

    def __init__(self, model: Any, tokenizer: Any, prompt_ids: list[int], sample_count: int) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.prompt_length = len(prompt_ids)
        self.input_ids = torch.tensor([prompt_ids] * sample_count, device=model.device)
        self.attention_mask = torch.ones_like(self.input_ids)
        self.loss_mask = torch.zeros_like(self.input_ids)
        self.kv_cache: DynamicCache | None = None

    def prefill_shared_prompt(self) -> None:
        """Cache all but the prompt's last token, which `generate` needs as its input."""
        self.kv_cache = DynamicCache(config=self.model.config)
        self.model(self.input_ids[:1, :-1], past_key_values=self.kv_cache, use_cache=True, logits_to_keep=1)
        self.kv_cache.batch_repeat_interleave(len(self.input_ids))

    def append_tokens(self, token_ids: Tensor, attention_mask: Tensor, loss_mask: Tensor) -> None:
        self.input_ids = torch.cat([self.input_ids, token_ids], dim=1)
        self.attention_mask = torch.cat([self.attention_mask, attention_mask], dim=1)
        self.loss_mask = torch.cat([self.loss_mask, loss_mask], dim=1)

    def sample_replies(self, generation_config: Any) -> list[list[int]]:
        """Append one turn to each episode, and return its ids without padding. `generate` extends `kv_cache`."""
        sequences = self.model.generate(
            self.input_ids,
            attention_mask=self.attention_mask,
            past_key_values=self.kv_cache,
            use_cache=True,
            generation_config=generation_config,
        )
        reply_ids = sequences[:, self.input_ids.shape[1] :]
        is_eos = (reply_ids == self.tokenizer.eos_token_id).long()
        earlier_eos_count = is_eos.cumsum(dim=1) - is_eos
        is_sampled = earlier_eos_count == 0
        self.append_tokens(reply_ids, is_sampled.long(), is_sampled.long())
        return [ids[mask].tolist() for ids, mask in zip(reply_ids, is_sampled, strict=True)]

    def append_tool_results(self, replies: list[list[int]], tool_messages: Messages) -> None:
        suffixes = []
        for reply_ids, message in zip(replies, tool_messages, strict=True):
            suffix = render_suffix(self.tokenizer, message)
            if reply_ids[-1] == self.tokenizer.eos_token_id:
                suffix = suffix.removeprefix(self.tokenizer.eos_token)
            suffixes.append(suffix)
        inputs = self.tokenizer(
            suffixes, add_special_tokens=False, padding=True, padding_side="left", return_tensors="pt"
        ).to(self.model.device)
        self.append_tokens(inputs.input_ids, inputs.attention_mask, torch.zeros_like(inputs.input_ids))

    def get_rollout_fields(self, sample_index: int) -> dict[str, list[int]]:
        """One episode without padding, under the keys that a `rollout_func` returns."""
        is_token = self.attention_mask[sample_index].bool()
        token_ids = self.input_ids[sample_index, is_token].tolist()
        loss_mask = self.loss_mask[sample_index, is_token].tolist()
        return {
            "prompt_ids": token_ids[: self.prompt_length],
            "completion_ids": token_ids[self.prompt_length :],
            "env_mask": loss_mask[self.prompt_length :],
        }


def render_suffix(tokenizer: Any, message: dict[str, Any]) -> str:
    """The template's text from the end of a reply, through `message`, to the start of the next reply."""
    conversation = [{"role": "user", "content": ""}, {"role": "assistant", "content": PLACEHOLDER_REPLY}, message]
    text = tokenizer.apply_chat_template(conversation, add_generation_prompt=True, tokenize=False)
    return text.partition(PLACEHOLDER_REPLY)[2]


def send_reply(episode: Episode, reply: str) -> Any:
    """The episode's new last message, or its score if it has ended."""
    try:
        return episode.send(reply)[-1]
    except StopIteration as end:
        return end.value


def run_group(
    trainer: Any, run_episode: EpisodeFunction, prompts: list[Messages], reuse_kv_cache: bool
) -> list[dict[str, Any]]:
    """The rollout fields and the score of each episode. `prompts` are equal, and all episodes have as many turns."""
    tokenizer = trainer.processing_class
    episodes = [run_episode(prompt, {"prompt": prompt}) for prompt in prompts]
    first_conversations = [next(episode) for episode in episodes]
    prompt_ids = tokenizer.apply_chat_template(first_conversations[0], add_generation_prompt=True, return_dict=False)
    batch = EpisodeBatch(trainer.model, tokenizer, prompt_ids, len(episodes))
    if reuse_kv_cache:
        batch.prefill_shared_prompt()
    with ThreadPoolExecutor(len(episodes)) as executor:
        while True:
            replies = batch.sample_replies(trainer.generation_config)
            texts = tokenizer.batch_decode(replies, skip_special_tokens=True)
            results = list(executor.map(send_reply, episodes, texts))
            if isinstance(results[0], float):
                break
            batch.append_tool_results(replies, results)
    return [batch.get_rollout_fields(index) | {"episode_score": score} for index, score in enumerate(results)]


@torch.no_grad()
def run_rollout(
    prompts: list[Messages], trainer: Any, *, run_episode: EpisodeFunction, reuse_kv_cache: bool
) -> dict[str, Any]:
    """The `rollout_func`. TRL repeats each prompt `num_generations` times in `prompts`."""
    records = []
    for group_prompts in in_batches(prompts, trainer.num_generations):
        records += run_group(trainer, run_episode, list(group_prompts), reuse_kv_cache)
    rollout: dict[str, Any] = {"logprobs": None}
    for key in records[0]:
        rollout[key] = [record[key] for record in records]
    return rollout


def get_episode_scores(episode_score: list[float], **columns: Any) -> list[float]:
    """The reward function. TRL passes it the rollout's extra fields by keyword."""
    return episode_score
