"""Multi-turn episodes. `run_episode(messages, row)` is a generator that yields conversations and receives replies.

Each turn is trained on the very token ids that it was sampled with. All episodes share one inference engine, and each
runs its user code in a thread of its own, so a slow tool delays only its own episode.
"""

import inspect
import math
import queue
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Generator
from copy import deepcopy
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, ClassVar, NamedTuple

import numpy as np

from configurator import Function, Sampling, setting
from errors import UserError
from formats.chat import ChatRenderer
from formats.messages import Message, append_completion, parse_messages
from formats.rows import parse_prompt_row
from inference.cache_size import PromptSize
from inference.engine import InferenceEngine, generate_completions
from inference.inference_model import InferenceModel, open_inference_model
from inference.sequence import Completion, Request, Sequence
from inference.stop_strings import make_stop_condition, truncate_after_stop
from model import Transformer
from ops.distributed import get_rank, run_on_all_ranks, world_size
from packing import Row, Tokens, common_prefix_length

MAX_ACTIVE_EPISODES = 1024  # per rank. Each has a thread.
# Decoding pauses this long for user code that was just resumed, so that the next turns of fast tools share a prefill.
REPLY_WAIT_SECONDS = 0.005


class MultiTurn(Sampling):
    """The settings for episodes. A script that can train on them sets `supports_episodes`."""

    help_title = "Episodes"
    supports_episodes: ClassVar[bool] = False
    run_episode: Function | None = setting(None, "generator fn(messages, row) that yields each turn's conversation")
    episode_timeout: float = setting(
        300.0, "seconds that run_episode may take between two turns", affects_fingerprint=False, gt=0
    )

    def runs_episodes(self) -> bool:
        return self.run_episode is not None

    def get_ignored_settings(self) -> dict[str, str]:
        ignored = super().get_ignored_settings()
        if not self.run_episode:
            ignored["episode_timeout"] = "run_episode is not set"
        return ignored

    def check(self) -> None:
        super().check()
        if not self.run_episode:
            return
        if not self.supports_episodes:
            raise UserError("run_episode is set, but this script's Settings do not declare supports_episodes.")
        try:
            inspect.signature(self.run_episode).bind("messages", "row")
        except TypeError:
            raise UserError("run_episode must be a generator function with the parameters (messages, row).") from None


@dataclass
class Episode:
    """One sample. A single-turn rollout is an episode of one turn."""

    sequences: list[Tokens] = field(default_factory=list)  # a turn that extends the last sequence is merged into it
    sampler_logps: list[np.ndarray] = field(default_factory=list)  # of each sequence's targets
    turn_count: int = 0
    messages: list[Message] = field(default_factory=list)  # the last turn's conversation
    reply: str = ""  # its sampled text
    completion: Completion | None = None  # its sampled tokens
    rewritten_conversations: list[list[Message]] = field(default_factory=list)  # earlier ones that `messages` omits
    rewards: dict[str, float] = field(default_factory=dict)  # what run_episode returned
    is_truncated: bool = False  # its next turn did not fit in max_len

    @property
    def finish_reason(self) -> str:
        if self.is_truncated:
            return "max_len"
        return self.completion.finish_reason if self.completion else "stop"

    def add_turn(self, messages: list[Message], prompt_ids: np.ndarray, completion: Completion, reply: str) -> None:
        ids = np.concatenate([prompt_ids, completion.token_ids])
        loss_mask = np.arange(len(ids)) >= len(prompt_ids)
        logps = completion.logps
        if self.sequences and common_prefix_length(self.sequences[-1].ids, prompt_ids) == len(self.sequences[-1].ids):
            previous_mask = self.sequences.pop().is_target
            loss_mask[: len(previous_mask)] = previous_mask
            logps = np.concatenate([self.sampler_logps.pop(), logps])
        self.sequences.append(Tokens(ids, loss_mask))
        self.sampler_logps.append(logps)

        if messages[: len(self.messages)] != self.messages:
            self.rewritten_conversations.append(append_completion(self.messages, self.reply))
        self.turn_count += 1
        self.messages = messages
        self.reply = reply
        self.completion = completion


def decode_reply(cfg: Sampling, chat: ChatRenderer, completion: Completion) -> str:
    """The sampled text, without its stop token."""
    token_ids = completion.token_ids
    if token_ids[-1] in chat.stop_ids:
        token_ids = token_ids[:-1]
    return truncate_after_stop(chat.tokenizer.decode(token_ids), cfg.stop)


class EpisodeRequest(NamedTuple):
    row: Row
    stream: tuple[int, ...]  # seeds the first turn. A later turn appends its index.


def sample_episodes(
    cfg: Sampling, model: Transformer, chat: ChatRenderer, requests: list[EpisodeRequest]
) -> tuple[list[Episode], int]:
    """An Episode for each request, the same on every rank, and the number of tokens that were prefilled."""
    if isinstance(cfg, MultiTurn) and cfg.run_episode:
        return sample_multi_turn_episodes(cfg, model, chat, requests)
    # A single turn has no user code, so it needs no thread.
    turn_requests = [Request(row.prompt_ids, stream) for row, stream in requests]
    is_stopped = make_stop_condition(cfg.stop, chat.tokenizer)
    completions, prefill_token_count = generate_completions(cfg, model, turn_requests, chat.stop_ids, is_stopped)
    episodes = [Episode() for _ in requests]
    for episode, (row, _), completion in zip(episodes, requests, completions, strict=True):
        episode.add_turn(row.record.get("prompt", []), row.prompt_ids, completion, decode_reply(cfg, chat, completion))
    return episodes, prefill_token_count


def sample_multi_turn_episodes(
    cfg: MultiTurn, model: Transformer, chat: ChatRenderer, requests: list[EpisodeRequest]
) -> tuple[list[Episode], int]:
    """Each rank runs a contiguous share, so a prompt's samples mostly share a KV cache. If one rank raises, all do."""
    start = len(requests) * get_rank() // world_size()
    stop = len(requests) * (get_rank() + 1) // world_size()

    # Any other exception may have interrupted a collective, after which the ranks cannot exchange it.
    outcome: tuple[list[Episode], int] | UserError
    try:
        with open_inference_model(cfg, model) as inference_model:
            outcome = EpisodeLoop(cfg, chat, inference_model, requests[start:stop]).run()
    except UserError as error:
        outcome = error

    def get_local_result() -> tuple[list[Episode], int]:
        if isinstance(outcome, UserError):
            raise outcome
        return outcome

    episodes = []
    prefill_token_count = 0
    for rank_episodes, rank_prefill_tokens in run_on_all_ranks(get_local_result):
        episodes += rank_episodes
        prefill_token_count += rank_prefill_tokens
    return episodes, prefill_token_count


class Yielded(NamedTuple):
    messages: Any


class Returned(NamedTuple):
    value: Any


class Raised(NamedTuple):
    traceback_text: str


Event = Yielded | Returned | Raised


class EpisodeThread(threading.Thread):
    """Runs one generator. It is a daemon, so that user code which hangs cannot keep the process from exiting."""

    def __init__(self, function: Callable[..., Any], request: EpisodeRequest, events: queue.SimpleQueue[Any]) -> None:
        super().__init__(daemon=True)
        self.function = function
        self.request = request
        self.events = events  # receives (this thread, Event)
        self.replies: queue.SimpleQueue[str | None] = queue.SimpleQueue()  # None closes the generator
        self.episode = Episode()

    def run(self) -> None:
        event: Event
        try:
            event = Returned(self.drive_generator())
        except BaseException:  # also SystemExit, which would end this thread silently
            event = Raised(traceback.format_exc())
        self.events.put((self, event))

    def drive_generator(self) -> Any:
        record = self.request.row.record
        generator = self.function(deepcopy(record["prompt"]), deepcopy(record["row"]))
        if not isinstance(generator, Generator):
            raise TypeError(f"run_episode must be a generator that yields messages, not {type(generator).__name__}.")
        reply = None
        while True:
            try:
                messages = generator.send(reply)
            except StopIteration as stop:
                return stop.value
            self.events.put((self, Yielded(deepcopy(messages))))
            reply = self.replies.get()
            if reply is None:
                generator.close()
                return None


class EpisodeLoop:
    """One rank's episodes. It passes conversations from their threads to the engine, and replies back."""

    def __init__(
        self, cfg: MultiTurn, chat: ChatRenderer, inference_model: InferenceModel, requests: list[EpisodeRequest]
    ) -> None:
        assert cfg.run_episode
        self.cfg = cfg
        self.chat = chat
        self.reward_name = getattr(cfg.run_episode, "__name__", "run_episode")
        self.max_prompt_tokens = cfg.max_len - cfg.max_new_tokens
        self.engine = InferenceEngine(
            cfg,
            inference_model,
            [PromptSize(len(requests), self.max_prompt_tokens, shared_token_count=0)],
            chat.stop_ids,
            make_stop_condition(cfg.stop, chat.tokenizer),
            cache_completions=True,
        )
        self.events: queue.SimpleQueue[tuple[EpisodeThread, Event]] = queue.SimpleQueue()
        self.threads = [EpisodeThread(cfg.run_episode, request, self.events) for request in requests]
        # An episode that has started and not ended is in one of these two.
        self.resume_times: dict[EpisodeThread, float] = {}  # it runs user code, since that time. Oldest first.
        self.turns: dict[Sequence, tuple[EpisodeThread, list[Message]]] = {}  # it waits for the engine

    def run(self) -> tuple[list[Episode], int]:
        unstarted = deque(self.threads)
        try:
            while unstarted or self.resume_times or self.turns:
                while unstarted and len(self.resume_times) + len(self.turns) < MAX_ACTIVE_EPISODES:
                    thread = unstarted.popleft()
                    self.resume_times[thread] = time.monotonic()
                    thread.start()
                self.handle_events()
                if self.turns:
                    for sequence in self.engine.step():
                        self.finish_turn(sequence)
        finally:
            for thread in self.threads:  # after an error, this closes the other generators
                thread.replies.put(None)
        return [thread.episode for thread in self.threads], self.engine.close()

    def handle_events(self) -> None:
        """Handle what user code has yielded or returned. Block only while there is nothing to decode."""
        while self.resume_times:
            slowest_thread = next(iter(self.resume_times))
            deadline = self.resume_times[slowest_thread] + self.cfg.episode_timeout
            wake_time = deadline
            if self.turns:
                latest_resume_time = next(reversed(self.resume_times.values()))
                wake_time = latest_resume_time + REPLY_WAIT_SECONDS
            try:
                thread, event = self.events.get(timeout=max(wake_time - time.monotonic(), 0))
            except queue.Empty:
                if time.monotonic() >= deadline:
                    problem = f"did not yield or return within episode_timeout={self.cfg.episode_timeout:g} seconds."
                    raise make_episode_error(slowest_thread, problem) from None
                return
            del self.resume_times[thread]
            match event:
                case Yielded(messages):
                    self.start_turn(thread, messages)
                case Returned(value):
                    thread.episode.rewards = self.parse_rewards(thread, value)
                case Raised(traceback_text):
                    raise make_episode_error(thread, f"raised an exception.\n{traceback_text}")

    def start_turn(self, thread: EpisodeThread, yielded: Any) -> None:
        try:
            messages = parse_messages(yielded, "user")
            prompt_ids = encode_conversation(self.chat, thread.request.row, messages)
        except UserError as error:
            raise make_episode_error(thread, f"yielded an invalid conversation: {error}") from None
        if len(prompt_ids) > self.max_prompt_tokens:
            thread.episode.is_truncated = True
            self.resume(thread, reply=None)
            return
        stream = thread.request.stream
        is_later_turn = thread.episode.turn_count > 0
        if is_later_turn:
            stream += (thread.episode.turn_count,)
        # A later turn goes first, while the KV cache still holds its history.
        sequence = self.engine.add_request(Request(prompt_ids, stream), has_priority=is_later_turn)
        self.turns[sequence] = (thread, messages)

    def finish_turn(self, sequence: Sequence) -> None:
        thread, messages = self.turns.pop(sequence)
        completion = sequence.to_completion()
        reply = decode_reply(self.cfg, self.chat, completion)
        thread.episode.add_turn(messages, sequence.request.prompt, completion, reply)
        self.resume(thread, reply)

    def resume(self, thread: EpisodeThread, reply: str | None) -> None:
        self.resume_times[thread] = time.monotonic()
        thread.replies.put(reply)

    def parse_rewards(self, thread: EpisodeThread, value: Any) -> dict[str, float]:
        scores = value if isinstance(value, dict) else {self.reward_name: value}
        rewards = {}
        for name, score in scores.items():
            if score is None:
                continue
            if not isinstance(score, Real | np.bool_) or not math.isfinite(score):
                problem = f"returned {score!r:.60}. It must return a finite number, a dict of those, or None."
                raise make_episode_error(thread, problem)
            rewards[str(name)] = float(score)
        return rewards


def encode_conversation(chat: ChatRenderer, row: Row, messages: list[Message]) -> np.ndarray:
    """The token ids with which a server would prompt for the next turn, given the row's tools and template kwargs."""
    if messages == row.record["prompt"]:
        return row.prompt_ids
    if not messages:
        raise UserError("it has no messages.")
    example, _ = parse_prompt_row(row.record["row"], chat.wraps_strings)
    example = replace(example, prompt=messages, completions=[], kind="messages", prefill=None, is_from_dataset=False)
    if messages[-1]["role"] == "assistant":
        example = replace(example, prompt=messages[:-1], prefill=messages[-1])
    return chat.prompt_ids(example)


def make_episode_error(thread: EpisodeThread, problem: str) -> UserError:
    location = thread.request.row.record["where"]
    return UserError(f"run_episode on {location}, after {thread.episode.turn_count} turn(s), {problem}")
