"""A request, its state while it is decoded, and its result."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

FinishReason = Literal["stop", "length"]


class Request(NamedTuple):
    prompt: np.ndarray  # token ids
    stream: tuple[int, ...]  # seeds this completion's random numbers, so they depend on neither batch nor rank


class Completion(NamedTuple):
    token_ids: np.ndarray  # int32, including the stop token if there is one
    logps: np.ndarray  # fp32, of each token at the sampling temperature, before top-k and top-p
    finish_reason: FinishReason


@dataclass(eq=False)
class Sequence:
    request: Request
    uniforms: np.ndarray  # a random number for each token, drawn in advance so that no schedule changes the completion
    token_ids: list[int] = field(default_factory=list)  # generated so far. The last one is not in the KV cache yet.
    logps: list[float] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    # Set when it is scheduled for prefill:
    block_table: list[int] = field(default_factory=list)  # position p is in block_table[p // BLOCK_SIZE]
    cached_token_count: int = 0  # its leading tokens that the prefix cache already held
    copied_block: int | None = None  # the cached partial block that holds the last of those, if any
    prefill_start: int = 0  # the first token to compute: cached_token_count, or where the last snapshot of a state ends
    use_long_rope: bool = False
    # For a model with recurrent layers:
    state_slot: int = 0
    initial_state_slot: int = 0  # holds the state before prefill_start
    snapshot_slots: dict[int, int] = field(default_factory=dict)  # prefix length -> the slot that the prefill fills

    def __len__(self) -> int:
        return len(self.request.prompt) + len(self.token_ids)

    def get_token_ids(self) -> np.ndarray:
        """The prompt and the generated tokens."""
        return np.concatenate([self.request.prompt, self.token_ids], dtype=np.int32, casting="unsafe")

    def get_next_uniforms(self, count: int) -> np.ndarray:
        return self.uniforms[len(self.token_ids) :][:count]

    def to_completion(self) -> Completion:
        assert self.finish_reason is not None
        return Completion(np.array(self.token_ids, np.int32), np.array(self.logps, np.float32), self.finish_reason)
