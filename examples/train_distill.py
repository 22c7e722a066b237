"""On-policy distillation: the student samples, and a teacher scores every sampled token (arXiv:2306.13649).

python -m examples.train_distill config/llama.py --max_steps=10

A token's advantage is the teacher's log-prob of it minus the student's. In expectation, that policy gradient is the
gradient of KL(student || teacher) at each position. train_distill_kl.py computes that KL exactly, with less variance.
"""

import torch
from torch import Tensor

import shard
from batch import Batch, token_logps
from configurator import setting
from engine import Metrics, accumulate, count_targets, evaluate, learning_rate, update
from model import Transformer
from reference import other_weights
from rollout import Online, group_metrics, sample_groups
from run import Args, Result, Run


class Settings(Online):
    section = "distill"
    # The estimate needs samples from the current student's unmodified distribution.
    unused = ("temperature", "top_k", "top_p", "rollout_batches", "rollout_epochs")
    lr: float = 1e-4
    teacher: str = setting("HuggingFaceTB/SmolLM2-360M-Instruct", "a model with the student's vocabulary")


def main(args: Args | None = None) -> Result:
    with Run(__file__, Settings, args) as run:
        cfg = run.cfg
        model = run.model
        teacher = shard.build_model(cfg, other_weights(cfg, cfg.teacher), frozen=True)

        def objective(model: Transformer, batch: Batch) -> dict[str, Tensor]:
            with torch.no_grad():
                teacher_logps = token_logps(teacher, batch)
            log_ratio = token_logps(model, batch) - teacher_logps
            # The gradient of log_ratio ** 2 / 2 is log_ratio x grad(log-prob), which is the policy gradient.
            return {"loss": log_ratio.square().sum() / 2, "kl": log_ratio.sum()}

        def evaluate_held_out() -> Metrics:
            groups = sample_groups(cfg, model, run.chat, run.held_out.take(), 0, cfg.num_samples)
            return evaluate(cfg, model, groups, objective, count_targets) | group_metrics(groups)

        for step in run.steps(evaluate_held_out):
            groups = sample_groups(cfg, model, run.chat, run.train.take(step.indices), step.rollout, cfg.num_samples)
            metrics = accumulate(cfg, model, groups, objective, count_targets)
            update(cfg, model, run.optimizer, learning_rate(cfg, step.number, len(run.plan)), metrics["grad_norm"])
            run.end_step(groups, metrics | group_metrics(groups))
        return run.finish()


if __name__ == "__main__":
    main()
