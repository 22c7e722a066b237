"""GRPO: raise the samples that score above their prompt's mean, and lower the others (arXiv:2402.03300).

python train_grpo.py config/sums.py
torchrun --nproc_per_node 2 train_grpo.py config/llama.py

As in DAPO (arXiv:2503.14476), the loss is divided by the step's tokens, and there is no KL term by default.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from batch import Batch, token_logps
from configurator import RolloutShape, setting
from engine import Mean, Metrics, accumulate, attach, count_targets, learning_rate, update
from errors import UserError
from model import Transformer
from packing import Row, in_batches
from reference import Reference, Referenced, Strategy
from rollout import Compared, Environment, Group
from run import Args, Result, Run


class Settings(Referenced, Compared):
    section = "grpo"
    supports_episodes = True
    lr: float = 1e-6
    num_samples: int = 8
    ref_mem_strategy: Strategy = "copy"
    beta: float = setting(0.0, "weight of the KL term; at 0 there is no reference model", ge=0)
    epsilon: float = setting(0.2, "a token's importance ratio is clipped to [1 - epsilon, 1 + epsilon_high]", gt=0)
    epsilon_high: float | None = setting(None, "the upper clipping range; default: epsilon", gt=0)
    scale_rewards: bool = setting(True, "divide advantages by their group's standard deviation")

    def get_rollout_shape(self) -> RolloutShape:
        return RolloutShape(self.num_samples, completions_per_row=1)

    def needs_reference_copy(self) -> bool:
        return self.beta > 0 and super().needs_reference_copy()

    def explain_collapse(self) -> str:
        return "Lower lr or epochs, or raise beta"

    def check(self) -> None:
        super().check()
        if self.ref_model and not self.beta:
            raise UserError("ref_model is set, but with beta=0 there is no KL term to use it.")


def compute_advantages(cfg: Settings, group: Group) -> np.ndarray:
    """[samples]. Exactly 0 in a tied group, and for a sample that no reward scored."""
    advantages = np.zeros(len(group.scores))
    if not group.is_tied:
        scores = group.scores[group.is_scored]
        scale = scores.std(ddof=1) + 1e-4 if cfg.scale_rewards else 1.0
        advantages[group.is_scored] = (scores - scores.mean()) / scale
    return advantages


def make_training_rows(cfg: Settings, groups: list[Group]) -> list[Row]:
    """One row per sample, so that a group may span micro-batches. Without a KL term, a tied group has no gradient."""
    rows = []
    for group in groups:
        if cfg.beta > 0 or not group.is_tied:
            group.values["advantage"] = compute_advantages(cfg, group)[group.sample_indices]
            rows += group.split_by_sample(max_tokens=cfg.max_len)
    return rows


def main(args: Args | None = None) -> Result:
    with Run(__file__, Settings, args) as run:
        cfg = run.cfg
        model = run.model
        environment = Environment(cfg, run.chat, run.is_raw)
        reference = Reference(cfg, model, run.weights) if cfg.beta else None
        compute_logps = partial(token_logps, temperature=cfg.temperature)
        reuses_rollout = cfg.rollout_batches * cfg.rollout_epochs > 1  # if not, the policy is the one that sampled

        def objective(model: Transformer, batch: Batch) -> dict[str, Tensor | Mean]:
            """Every tensor is [N], with one value for each sampled token."""
            reference_logps = reference(batch, compute_logps) if reference else None
            logps, entropy = compute_logps(model, batch, entropy=True)
            old_logps = batch.per_token("old_logps") if reuses_rollout else logps.detach()
            ratio = (logps - old_logps).exp()
            advantage = batch.per_token("advantage")
            unclipped = ratio * advantage
            clipped = ratio.clamp(1 - cfg.epsilon, 1 + (cfg.epsilon_high or cfg.epsilon)) * advantage
            sums = {"loss": -torch.min(unclipped, clipped).sum()}
            if reference_logps is not None:
                log_ratio = reference_logps - logps
                # The k3 estimator. Weighted by the ratio, its gradient is that of KL(policy || reference).
                sums["kl"] = (ratio * (log_ratio.expm1() - log_ratio)).sum()
                sums["loss"] = sums["loss"] + cfg.beta * sums["kl"]
            if reuses_rollout:
                sums["clip_ratio"] = (clipped < unclipped).sum()
            logp_gap = (old_logps - batch.per_token("sampler_logps")).abs()
            return sums | {
                "entropy": Mean(entropy.sum(), len(logps)),
                "sampling/logp_gap": Mean(logp_gap.sum(), len(logps)),
            }

        def compute_gradient(groups: list[Group], rows: list[Row]) -> Metrics:
            if not rows:  # every group is tied. The optimizer still steps, for its momentum and weight decay.
                for parameter in model.get_trainable_parameters().values():
                    parameter.grad = torch.zeros_like(parameter)
                return {"loss": 0.0, "grad_norm": 0.0}
            token_count = count_targets(groups)  # the divisor includes the tied groups, which `rows` leaves out
            return accumulate(cfg, model, rows, objective, count=lambda _: token_count)

        for step in run.steps(lambda: environment.evaluate(model, run.held_out, reference, run.notes, run.step)):
            if step.starts_rollout:
                rollout = environment.rollout(model, run.train, step.drawn, step.rollout, cfg.num_samples)
                rows_by_step = [make_training_rows(cfg, groups) for groups in in_batches(rollout, cfg.batch_size)]
                if reuses_rollout:
                    attach(cfg, model, "old_logps", compute_logps, *rows_by_step)
            groups = rollout[step.part]
            index_in_rollout = step.part.start // cfg.batch_size
            metrics = compute_gradient(groups, rows_by_step[index_in_rollout])
            lr = learning_rate(cfg, step.number, len(run.plan))
            update(cfg, model, run.optimizer, lr, metrics["grad_norm"])
            run.end_step(groups, metrics | environment.metrics(groups))
        return run.finish()


if __name__ == "__main__":
    main()
