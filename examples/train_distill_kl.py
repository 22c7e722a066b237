"""On-policy distillation by the exact KL(student || teacher) over the whole vocabulary (GKD, arXiv:2306.13649).

python -m examples.train_distill_kl config/distill.py

`loss` and `eval/loss` are that KL in nats per token, on completions that the student samples.
"""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import shard
from batch import Batch
from configurator import setting
from engine import Metrics, accumulate, count_targets, evaluate, learning_rate, update
from model import Transformer
from reference import other_weights
from rollout import Online, group_metrics, sample_groups
from run import Args, Result, Run

CHUNK_TOKENS = 256  # logits exist for this many tokens at a time, in forward and in backward


class Settings(Online):
    section = "distill"
    unused = ("rollout_batches", "rollout_epochs")
    lr: float = 1e-5
    teacher: str = setting("HuggingFaceTB/SmolLM2-360M-Instruct", "a model with the student's vocabulary")


def compute_kl(student_hidden: Tensor, student_head: Tensor, teacher_hidden: Tensor, teacher_head: Tensor) -> Tensor:
    """The KL summed over tokens, from hidden states [tokens, hidden_size] and head weights [vocab, hidden_size]."""
    vocab_size = min(len(student_head), len(teacher_head))  # models of one family may pad the vocabulary differently
    student_logits = student_hidden @ student_head[:vocab_size].to(student_hidden.dtype).T
    teacher_logits = teacher_hidden @ teacher_head[:vocab_size].T
    student_logps = student_logits.float().log_softmax(-1)
    teacher_logps = teacher_logits.float().log_softmax(-1)
    return (student_logps.exp() * (student_logps - teacher_logps)).sum()


def main(args: Args | None = None) -> Result:
    with Run(__file__, Settings, args) as run:
        cfg = run.cfg
        model = run.model
        teacher = shard.build_model(cfg, other_weights(cfg, cfg.teacher), frozen=True)

        def objective(model: Transformer, batch: Batch) -> dict[str, Tensor]:
            with torch.no_grad():  # the weight is cloned because FSDP may free it when the forward pass returns
                teacher_hidden, teacher_head = batch.run(teacher, lambda hidden, head: (hidden, head.clone()))

            def sum_kl_by_chunk(hidden: Tensor, head: Tensor) -> Tensor:
                chunks = zip(hidden.split(CHUNK_TOKENS), teacher_hidden.split(CHUNK_TOKENS), strict=True)
                sums = []
                for student_chunk, teacher_chunk in chunks:  # checkpoint() frees a chunk's logits until backward
                    sums.append(
                        checkpoint(compute_kl, student_chunk, head, teacher_chunk, teacher_head, use_reentrant=False)
                    )
                return torch.stack(sums).sum()

            return {"loss": batch.run(model, sum_kl_by_chunk)}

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
