"""Three variants of GRPO, each with truncated importance sampling.

python -m examples.train_grpo_variants config/sums.py --algorithm=cispo --rollout_epochs=2

gspo     clips one ratio per sequence, the geometric mean of its tokens' ratios (arXiv:2507.18071)
cispo    clips the ratio as a constant weight, so that every token keeps its gradient (arXiv:2506.13585)
dr_grpo  divides neither advantages by their standard deviation, nor the loss by the sampled length (arXiv:2503.20783)

The sampler's log-probs differ from the trainer's by rounding. Truncated importance sampling corrects for that: it
weights a token's loss by min(trainer's probability / sampler's probability, max_sampler_ratio).
"""

from functools import partial
from typing import Literal

import torch
from torch import Tensor

from batch import Batch, token_logps
from configurator import RolloutShape, setting
from engine import NormalizerFn, accumulate, attach, count_targets, learning_rate, update
from model import Transformer
from packing import Row, in_batches
from rollout import Compared, Environment, Group
from run import Args, Result, Run

DEFAULT_EPSILONS = {"gspo": (3e-4, 4e-4), "cispo": (1.0, 4.0), "dr_grpo": (0.2, 0.2)}


class Settings(Compared):
    section = "grpo"
    lr: float = 1e-6
    num_samples: int = 8
    algorithm: Literal["gspo", "cispo", "dr_grpo"] = setting("gspo", "gspo, cispo or dr_grpo")
    epsilon: float | None = setting(None, "ratios are clipped below at 1 - this; default: by algorithm", gt=0)
    epsilon_high: float | None = setting(None, "ratios are clipped above at 1 + this; default: by algorithm", gt=0)
    max_sampler_ratio: float = setting(2.0, "upper bound of a token's importance sampling weight", ge=1)

    def get_rollout_shape(self) -> RolloutShape:
        return RolloutShape(self.num_samples, completions_per_row=1)

    def clip_ratio(self, ratio: Tensor) -> Tensor:
        default_low, default_high = DEFAULT_EPSILONS[self.algorithm]
        return ratio.clamp(1 - (self.epsilon or default_low), 1 + (self.epsilon_high or default_high))


def make_normalizer(cfg: Settings, groups: list[Group]) -> NormalizerFn:
    """The divisor of a step's loss. It counts the tied groups too, although they are not among the trained rows."""
    sequence_count = len(groups) * cfg.num_samples
    counts = {"gspo": sequence_count, "cispo": count_targets(groups), "dr_grpo": sequence_count * cfg.max_new_tokens}
    return lambda rows: counts[cfg.algorithm]


def make_rows(cfg: Settings, groups: list[Group]) -> list[Row]:
    """A row with an advantage for each completion. A tied group has no gradient, and is left out."""
    rows = []
    for group in groups:
        if group.is_tied:
            continue
        advantages = group.scores - group.scores.mean()
        if cfg.algorithm != "dr_grpo":
            advantages = advantages / (group.scores[group.is_scored].std(ddof=1) + 1e-4)
        group.values["advantage"] = advantages
        rows += [group.pick(i) for i in range(cfg.num_samples)]
    return rows


def objective(cfg: Settings, model: Transformer, batch: Batch) -> dict[str, Tensor]:
    logps = token_logps(model, batch, cfg.temperature)  # [N]
    is_on_policy = cfg.rollout_batches * cfg.rollout_epochs == 1
    old_logps = logps.detach() if is_on_policy else batch.per_token("old_logps")
    log_ratio = logps - old_logps
    weight = (old_logps - batch.per_token("sampler_logps")).exp().clamp(max=cfg.max_sampler_ratio)
    advantage = batch.per_token("advantage")

    if cfg.algorithm == "gspo":  # [N] -> [A]
        log_ratio = batch.sum_by_answer(log_ratio) / batch.lengths
        weight = batch.sum_by_answer(weight) / batch.lengths
        advantage = batch.per_answer("advantage")

    ratio = log_ratio.exp()
    if cfg.algorithm == "cispo":
        surrogate = cfg.clip_ratio(ratio).detach() * advantage * logps
    else:
        surrogate = torch.min(ratio * advantage, cfg.clip_ratio(ratio) * advantage)
    return {"loss": -(weight * surrogate).sum()}


def main(args: Args | None = None) -> Result:
    with Run(__file__, Settings, args) as run:
        cfg = run.cfg
        model = run.model
        environment = Environment(cfg, run.chat, run.is_raw)

        for step in run.steps(lambda: environment.evaluate(model, run.held_out, None, run.notes, run.step)):
            if step.starts_rollout:
                rollout = environment.rollout(model, run.train, step.drawn, step.rollout, cfg.num_samples)
                batches = [make_rows(cfg, groups) for groups in in_batches(rollout, cfg.batch_size)]
                if cfg.rollout_batches * cfg.rollout_epochs > 1:
                    attach(cfg, model, "old_logps", partial(token_logps, temperature=cfg.temperature), *batches)
            groups = rollout[step.part]
            rows = batches[step.part.start // cfg.batch_size]
            metrics = accumulate(cfg, model, rows, partial(objective, cfg), make_normalizer(cfg, groups))
            update(cfg, model, run.optimizer, learning_rate(cfg, step.number, len(run.plan)), metrics["grad_norm"])
            run.end_step(groups, metrics | environment.metrics(groups))
        return run.finish()


if __name__ == "__main__":
    main()
