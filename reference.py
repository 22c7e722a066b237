"""The frozen model that a policy is measured against: the weights that the run started from, or `ref_model`."""

from collections.abc import Sequence
from functools import cache, partial
from modulefinder import ModuleFinder
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor
from tqdm import tqdm

import shard
from batch import Batch, answer_logps
from configurator import Config, Training, setting
from data import Dataset
from engine import ForwardFn, attach
from errors import UserError
from files import SOURCE_ROOT, atomic_write, compute_hash, hash_files
from lora import disable_adapters
from model import Transformer
from ops import distributed
from packing import in_batches
from pretrained.tokenizer import load_tokenizer
from pretrained.weights import PretrainedWeights

Strategy = Literal["precompute", "copy", "offload"]
STEPS_PER_CACHE_FILE = 64


class Referenced(Config):
    """The settings of a script that uses a reference model."""

    help_title = "Reference model"
    ref_model: str = setting("", "the reference model; default: the starting model")
    ref_mem_strategy: Strategy = setting(
        "precompute",
        "precompute (offline only), copy or offload; LoRA needs none without ref_model",
        affects_fingerprint=False,
    )

    def uses_lora(self) -> bool:
        return isinstance(self, Training) and self.lora_rank > 0

    def is_reference_lora_base(self) -> bool:
        """Whether the reference is the model under the LoRA adapters, which needs no extra memory."""
        return self.uses_lora() and not self.ref_model

    def needs_reference_copy(self) -> bool:
        return self.ref_mem_strategy == "copy" and not self.is_reference_lora_base()

    def check(self) -> None:
        super().check()
        is_online = self.get_rollout_shape() is not None
        if is_online and self.ref_mem_strategy == "precompute" and not self.uses_lora():
            raise UserError(
                "ref_mem_strategy=precompute needs the completions in advance. Online, use copy or offload."
            )


def open_language_model(cfg: Config, name: str) -> PretrainedWeights:
    """The weights of a model that must be able to predict tokens."""
    weights = PretrainedWeights(name, cfg.seed)
    if weights.is_random:
        raise UserError(f"{name} contains no weight files.")
    if weights.arch.scalar_head:
        raise UserError(f"{name} is a reward model: it has a score head, and predicting tokens requires an lm_head.")
    return weights


def other_weights(cfg: Config, name: str) -> PretrainedWeights:
    """The weights of a second model that reads the policy's token ids, such as a reference or a teacher."""
    policy_vocabulary = load_tokenizer(cfg.model).backend.get_vocab()
    other_vocabulary = load_tokenizer(name).backend.get_vocab()
    if not policy_vocabulary.items() <= other_vocabulary.items():
        raise UserError(f"{name} has another vocabulary than {cfg.model}, so it cannot read that model's tokens.")
    return open_language_model(cfg, name)


class Reference:
    """The reference model's log-probs, without gradients.

    `reference(batch)` is [A], one for each completion. `reference(batch, token_logps)` is [N], one for each target.
    """

    def __init__(self, cfg: Referenced, policy: Transformer, weights: PretrainedWeights) -> None:
        """`weights` are those that the policy started from."""
        self.cfg = cfg
        self.policy = policy
        self.weights = other_weights(cfg, cfg.ref_model) if cfg.ref_model else weights
        # Parameters that a fork adds to model.py are trained under LoRA too, so disabling adapters is not enough.
        self.uses_disabled_adapters = cfg.is_reference_lora_base() and not policy.has_custom_parameters()
        self.is_precomputed = False
        self.frozen_model: Transformer | None = None
        if cfg.ref_mem_strategy != "precompute" and not self.uses_disabled_adapters:
            self.frozen_model = self.load_frozen_model()

    @torch.no_grad()
    def __call__(self, batch: Batch, read: ForwardFn = answer_logps) -> Tensor:
        if self.uses_disabled_adapters:
            with disable_adapters(self.policy):
                return read(self.policy, batch)
        if self.is_precomputed and read is answer_logps:
            return batch.per_answer("reference")
        if self.frozen_model is None:
            self.frozen_model = self.load_frozen_model()
        return read(self.frozen_model, batch)

    def load_frozen_model(self) -> Transformer:
        cfg = self.cfg
        if self.should_offload():
            cfg = cfg.replace(cpu_offload=True, reshard_after_forward=True)  # one layer is on the GPU at a time
        return shard.build_model(cfg, self.weights, frozen=True)

    def should_offload(self) -> bool:
        if self.cfg.ref_mem_strategy != "precompute" or not torch.cuda.is_available():
            return self.cfg.ref_mem_strategy == "offload"
        # The memory plan reserves nothing under precompute, so the model may take only half of the free GPU memory.
        meta_model = shard.build_meta_model(self.cfg, self.weights.arch, frozen=True)
        shard_bytes = sum(parameter.nbytes for parameter in meta_model.parameters()) / distributed.world_size()
        free_bytes, _ = torch.cuda.mem_get_info()
        return distributed.all_reduce_any(shard_bytes > free_bytes / 2)

    def precompute(self, schedule: Sequence[tuple[Dataset, list[np.ndarray]]], is_trained: bool) -> None:
        """Under ref_mem_strategy=precompute, store each row's `values["reference"]`, so no second model stays loaded.

        `schedule` lists each dataset with the row indices of its batches. `is_trained` says that the policy has
        taken a step, and so no longer equals the starting model.
        """
        cfg = self.cfg
        if cfg.ref_mem_strategy != "precompute" or self.uses_disabled_adapters:
            return
        model = None if is_trained or cfg.ref_model else self.policy
        cache_directory = Path(cfg.cache_dir).expanduser() / "reference"
        model_key = self.compute_cache_key()
        for data, batches in schedule:
            logps = np.full((len(data), data.metadata["answers_per_row"]), np.nan, np.float32)
            chunks = in_batches(batches, STEPS_PER_CACHE_FILE)
            for chunk in tqdm(chunks, desc="reference", disable=distributed.get_rank() > 0, leave=False, delay=2):
                indices = np.concatenate(chunk)
                chunk_key = compute_hash(model_key, data.digest(), [batch.tolist() for batch in chunk])
                path = cache_directory / f"{chunk_key}.npy"
                chunk_logps = distributed.run_on_rank0(partial(read_cached_logps, path, logps[indices].shape))
                if chunk_logps is None:
                    model = model or self.load_frozen_model()
                    chunk_logps = compute_logps(cfg, model, data, chunk)
                    distributed.run_on_rank0(partial(write_cached_logps, path, chunk_logps))
                logps[indices] = chunk_logps
            data.values["reference"] = logps
        self.is_precomputed = True

    def compute_cache_key(self) -> str:
        """A hash of everything but the rows that determines the log-probs, including their rounding."""
        cfg = self.cfg
        weights_digest = distributed.run_on_rank0(lambda: self.weights.digest)
        numerics = (cfg.dtype, cfg.seed, cfg.micro_batch_tokens, cfg.compile)
        devices = (distributed.world_size(), self.policy.device.type)
        return compute_hash(weights_digest, numerics, devices, hash_files(find_forward_sources()))


@cache
def find_forward_sources() -> list[Path]:
    """The project's files that load a model and compute its log-probs.

    They are found by following imports, so that a file that is added or moved cannot drop out of the cache key.
    """
    finder = ModuleFinder(path=[str(SOURCE_ROOT)])
    for module_name in ("engine", "shard", "pretrained.weights"):
        finder.import_hook(module_name)
    files = [module.__file__ for module in finder.modules.values()]  # type: ignore[attr-defined]
    return sorted(Path(file) for file in [__file__, *files] if file)  # a built-in module has no file


def compute_logps(cfg: Config, model: Transformer, data: Dataset, batches: list[np.ndarray]) -> np.ndarray:
    """[rows, completions per row], computed in the micro-batches that training will use."""
    rows_by_batch = [data.take(indices) for indices in batches]
    attach(cfg, model, "reference", answer_logps, *rows_by_batch)
    logps = []
    for rows in rows_by_batch:
        logps += [row.values["reference"] for row in rows]
    return np.array(logps, np.float32)


def read_cached_logps(path: Path, expected_shape: tuple[int, ...]) -> np.ndarray | None:
    """None if the file is missing or corrupt."""
    try:
        logps = np.load(path)
    except (OSError, ValueError, EOFError):
        return None
    if logps.shape != expected_shape or not np.isfinite(logps).all():
        return None
    return logps


def write_cached_logps(path: Path, logps: np.ndarray) -> None:
    with FileLock(path.parent.with_suffix(".lock")), atomic_write(path) as temporary_path:
        with temporary_path.open("wb") as file:
            np.save(file, logps)
