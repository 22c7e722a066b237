"""DAPO: GRPO that replaces tied groups with new prompts, and masks overlong samples (arXiv:2503.14476).

python -m examples.train_dapo config/sums.py --max_new_tokens=64

Its other two changes are in train_grpo.py too: a higher upper clipping bound, and a loss divided by the step's tokens.
"""

from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from batch import Batch, token_logps
from configurator import RolloutShape, setting
from data import Dataset
from engine import accumulate, attach, count_targets, learning_rate, update
from model import Transformer
from packing import Row, Step, in_batches
from rollout import Compared, Environment, Group
from run import Args, Result, Run


class Settings(Compared):
    section = "grpo"
    lr: float = 1e-6
    num_samples: int = 8
    epsilon: float = setting(0.2, "ratios are clipped below at 1 - this", gt=0)
    epsilon_high: float = setting(0.28, "ratios are clipped above at 1 + this", gt=0)
    max_refills: int = setting(3, "maximum additional rollouts to replace the groups that give no gradient", ge=0)
    mask_overlong: bool = setting(True, "do not train on a sample that reached max_new_tokens without stopping")

    def get_rollout_shape(self) -> RolloutShape:
        return RolloutShape(self.num_samples, completions_per_row=1)

    def explain_zero_gradient(self, metrics: dict[str, float]) -> str:
        if self.mask_overlong and metrics["completions/eos_share"] == 0:
            return "Every sample reached max_new_tokens, and was masked. Raise it, or set mask_overlong=False."
        return super().explain_zero_gradient(metrics)


def make_rows(cfg: Settings, group: Group) -> list[Row]:
    """A row for each sample to train on. A masked sample's score still counts towards the others' advantages."""
    if group.is_tied:
        return []
    scale = group.scores[group.is_scored].std(ddof=1) + 1e-4
    group.values["advantage"] = (group.scores - group.scores.mean()) / scale
    return [group.pick(i) for i in range(cfg.num_samples) if group.has_eos[i] or not cfg.mask_overlong]


def sample_with_refills(
    cfg: Settings, environment: Environment, model: Transformer, data: Dataset, step: Step
) -> tuple[list[Group], list[list[Row]]]:
    """Return every sampled group, and the rows of the first len(step.drawn) groups that give a gradient."""
    prompt_count = len(step.drawn)
    rng = np.random.default_rng([cfg.seed, step.rollout])  # the same on every rank, and after resuming
    indices = step.drawn
    sampled_groups = []
    rows_by_group = []
    for refill in range(cfg.max_refills + 1):
        stream_number = step.rollout * (cfg.max_refills + 1) + refill
        for group in environment.rollout(model, data, indices, stream_number, cfg.num_samples):
            sampled_groups.append(group)
            rows = make_rows(cfg, group)
            if rows:
                rows_by_group.append(rows)
        if len(rows_by_group) >= prompt_count:
            break
        indices = rng.choice(len(data), prompt_count, replace=False)
    return sampled_groups, rows_by_group[:prompt_count]


def objective(cfg: Settings, model: Transformer, batch: Batch) -> dict[str, Tensor]:
    logps = token_logps(model, batch, cfg.temperature)  # [N]
    is_on_policy = cfg.rollout_batches * cfg.rollout_epochs == 1
    old_logps = logps.detach() if is_on_policy else batch.per_token("old_logps")
    ratio = (logps - old_logps).exp()
    clipped_ratio = ratio.clamp(1 - cfg.epsilon, 1 + cfg.epsilon_high)
    advantage = batch.per_token("advantage")
    return {"loss": -torch.min(ratio * advantage, clipped_ratio * advantage).sum()}


def main(args: Args | None = None) -> Result:
    with Run(__file__, Settings, args) as run:
        cfg = run.cfg
        model = run.model
        environment = Environment(cfg, run.chat, run.is_raw)

        for step in run.steps(lambda: environment.evaluate(model, run.held_out, None, run.notes, run.step)):
            if step.starts_rollout:
                groups, rows_by_group = sample_with_refills(cfg, environment, model, run.train, step)
                if cfg.rollout_batches * cfg.rollout_epochs > 1:
                    batches = [list(chain(*part)) for part in in_batches(rows_by_group, cfg.batch_size)]
                    attach(cfg, model, "old_logps", partial(token_logps, temperature=cfg.temperature), *batches)
            trained_groups = rows_by_group[step.part]
            rows = list(chain(*trained_groups))
            metrics = accumulate(cfg, model, rows, partial(objective, cfg), count_targets)
            update(cfg, model, run.optimizer, learning_rate(cfg, step.number, len(run.plan)), metrics["grad_norm"])
            # Scores are averaged over every sampled group. The trained ones exclude the easiest and hardest prompts.
            metrics |= environment.metrics(groups) | {"trained_prompts": len(trained_groups)}
            run.end_step(groups[step.part], metrics)
        return run.finish()


if __name__ == "__main__":
    main()
