"""The inference engine: the loop around the scheduler and the model runner, and sampling for a list of requests."""

from collections import Counter
from collections.abc import Callable, Collection

import numpy as np
import torch

from configurator import Config, Sampling
from inference.cache_size import PromptSize, compute_required_size, fit_to_memory
from inference.inference_model import InferenceModel, open_inference_model
from inference.model_runner import ModelRunner
from inference.sampler import SamplingParams
from inference.scheduler import Scheduler, SchedulerConfig, StopCondition
from inference.sequence import Completion, Request, Sequence
from model import Transformer
from ops.distributed import all_gather_object, get_rank, world_size

MAX_NUM_SEQS = {"cpu": 256, "cuda": 512}  # decoded at once, each with a full row of logits
MAX_BLOCK_TABLE_ENTRIES = 2**14  # in a batch. Without Triton, attention's working memory is proportional to them.
STEPS_PER_SYNC_WITH_CUDA_GRAPHS = 16
TokenCallback = Callable[[np.ndarray], None]  # receives the first request's token ids as they grow


class InferenceEngine:
    """Requests may be added at any time. The KV cache lives as long as the engine, which is within one rollout."""

    def __init__(
        self,
        cfg: Config,
        inference_model: InferenceModel,
        prompt_sizes: list[PromptSize],
        stop_ids: Collection[int],
        is_stopped: StopCondition | None = None,
        cache_completions: bool = False,
    ) -> None:
        model = inference_model.transformer
        steps_per_sync = STEPS_PER_SYNC_WITH_CUDA_GRAPHS if inference_model.cuda_graphs else 1
        if model.arch.deltanet and cache_completions:
            steps_per_sync = 1  # the next turn needs the state at the stop token, and a state cannot be rewound
        self.seed = cfg.seed
        self.max_decoded_tokens = cfg.max_new_tokens + steps_per_sync

        required_size = compute_required_size(prompt_sizes, self.max_decoded_tokens, has_turns=cache_completions)
        cache_size = fit_to_memory(required_size, model, inference_model.use_triton, cfg.rollout_tokens)
        max_num_seqs = MAX_NUM_SEQS[model.device.type]
        if not inference_model.use_triton:
            max_num_seqs = min(max_num_seqs, max(MAX_BLOCK_TABLE_ENTRIES // cache_size.blocks_per_sequence, 1))
        if cache_size.state_count:
            max_num_seqs = min(max_num_seqs, cache_size.state_count)
        config = SchedulerConfig(
            max_new_tokens=cfg.max_new_tokens,
            block_count=cache_size.block_count,
            max_num_seqs=max_num_seqs,
            max_prefill_tokens=cfg.micro_batch_tokens,
            steps_per_sync=steps_per_sync,
            stop_ids=set(stop_ids),
            is_stopped=is_stopped,
            long_rope_threshold=model.arch.long_rope_threshold,
            cache_completions=cache_completions,
            state_count=cache_size.state_count,
        )
        self.scheduler = Scheduler(config)
        self.runner = ModelRunner(inference_model, config, cache_size.blocks_per_sequence, get_sampling_params(cfg))

    def add_request(self, request: Request, has_priority: bool = False) -> Sequence:
        generator = np.random.default_rng([self.seed, *request.stream])
        sequence = Sequence(request, uniforms=1 - generator.random(self.max_decoded_tokens, np.float32))
        if has_priority:
            self.scheduler.waiting.appendleft(sequence)
        else:
            self.scheduler.waiting.append(sequence)
        return sequence

    @torch.no_grad()
    def step(self) -> list[Sequence]:
        """Prefill if there is room for waiting sequences, and otherwise decode. Returns the sequences that finished."""
        self.scheduler.allocate_or_preempt()
        sequences = self.scheduler.schedule_prefill()
        if sequences:
            token_ids, logps = self.runner.prefill(sequences)
        else:
            # Sequences that share blocks become adjacent, so that the decode kernel reads those blocks once.
            sequences = sorted(self.scheduler.running, key=lambda sequence: sequence.block_table)
            token_ids, logps = self.runner.decode(sequences)
        for sequence, new_token_ids, new_logps in zip(sequences, token_ids, logps, strict=True):
            self.scheduler.append_tokens(sequence, new_token_ids, new_logps)
        return [sequence for sequence in sequences if sequence.finish_reason]

    def close(self) -> int:
        """Free the caches. Returns the number of tokens that were prefilled."""
        self.runner.release_caches()
        return self.runner.prefill_token_count


def get_sampling_params(cfg: Config) -> SamplingParams:
    """Greedy if `cfg` has no sampling settings."""
    if isinstance(cfg, Sampling):
        return SamplingParams(cfg.temperature, cfg.top_k, cfg.top_p)
    return SamplingParams()


def generate_completions(
    cfg: Config,
    model: Transformer,
    requests: list[Request],
    stop_ids: Collection[int],
    is_stopped: StopCondition | None = None,
    on_tokens: TokenCallback | None = None,
) -> tuple[list[Completion], int]:
    """One completion per request, and the number of tokens that were prefilled.

    Every rank passes all requests, decodes some of them, and returns all completions.
    """
    local_indices = select_local_requests(requests)
    local_completions = {}
    prefill_token_count = 0
    with open_inference_model(cfg, model) as inference_model:
        if local_indices:
            prompt_sizes = measure_prompts([requests[i] for i in local_indices])
            engine = InferenceEngine(cfg, inference_model, prompt_sizes, stop_ids, is_stopped)
            sequences = {i: engine.add_request(requests[i]) for i in local_indices}
            while engine.scheduler.has_work():
                engine.step()
                if on_tokens:
                    on_tokens(np.array(sequences[local_indices[0]].token_ids, np.int32))
            local_completions = {i: sequence.to_completion() for i, sequence in sequences.items()}
            prefill_token_count = engine.close()

    completions = {}
    total_prefill_tokens = 0
    for rank_completions, rank_prefill_tokens in all_gather_object((local_completions, prefill_token_count)):
        completions.update(rank_completions)
        total_prefill_tokens += rank_prefill_tokens
    return [completions[i] for i in range(len(requests))], total_prefill_tokens


def sample(
    cfg: Config,
    model: Transformer,
    requests: list[Request],
    stop_ids: Collection[int],
    on_tokens: TokenCallback | None = None,
    is_stopped: StopCondition | None = None,
) -> list[np.ndarray]:
    """generate_completions, returning only each completion's token ids."""
    completions, _ = generate_completions(cfg, model, requests, stop_ids, is_stopped, on_tokens)
    return [completion.token_ids for completion in completions]


def select_local_requests(requests: list[Request]) -> list[int]:
    """The indices of this rank's requests, longest prompt first. A prompt's samples are adjacent, and on one rank."""
    indices_by_prompt: dict[bytes, list[int]] = {}
    for i, request in enumerate(requests):
        indices_by_prompt.setdefault(request.prompt.tobytes(), []).append(i)
    prompts = sorted(indices_by_prompt, key=lambda prompt: (-len(prompt), prompt))
    local_prompts = prompts[get_rank() :: world_size()]
    return [i for prompt in local_prompts for i in indices_by_prompt[prompt]]


def measure_prompts(requests: list[Request]) -> list[PromptSize]:
    sample_counts = Counter((request.prompt.tobytes(), len(request.prompt)) for request in requests)
    return [PromptSize(count, length, length) for (_, length), count in sample_counts.items()]
