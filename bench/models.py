"""Loading a model for inference inside a benchmark's own process."""

import shard
from configurator import Config
from model import Transformer
from ops.hardware import get_hardware
from pretrained.weights import PretrainedWeights
from run.memory_plan import resolve_auto_settings


def load_frozen_model[Settings: Config](cfg: Settings) -> tuple[Settings, Transformer]:
    """`cfg` with its automatic settings resolved, and `cfg.model` without gradients."""
    weights = PretrainedWeights(cfg.model, cfg.seed)
    cfg = resolve_auto_settings(cfg, weights.arch, get_hardware())
    return cfg, shard.build_model(cfg, weights, frozen=True)
