"""KTO: learn from single completions that a column `label` marks as desirable or not (arXiv:2402.01306).

python -m examples.train_kto --data=labelled.jsonl
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from batch import Batch, answer_logps
from configurator import Training, setting
from engine import Metrics, accumulate, evaluate, learning_rate, update
from model import Transformer
from packing import Row, Tokens
from reference import Reference, Referenced, Strategy
from rollout import total_kl
from run import Args, Result, Run


class Settings(Referenced, Training):
    section, rows, columns = "kto", "answers", ("label",)
    lr: float = 1e-6
    ref_mem_strategy: Strategy = "copy"
    beta: float = setting(0.1, "strength of the KL regularisation towards the reference", gt=0)
    desirable_weight: float = setting(1.0, "weight of the desirable completions' loss", ge=0)
    undesirable_weight: float = setting(1.0, "weight of the undesirable completions' loss", ge=0)


def make_mismatched_rows(rows: Sequence[Row]) -> list[Row]:
    """Pair each row's prompt with the previous row's completion."""
    mismatched_rows = []
    for i, row in enumerate(rows):
        sequence = row.answers[0]
        previous = rows[i - 1].answers[0]
        prompt = slice(0, sequence.is_target.argmax())
        completion = slice(previous.is_target.argmax(), None)
        ids = np.concatenate([sequence.ids[prompt], previous.ids[completion]])
        loss_mask = np.concatenate([sequence.is_target[prompt], previous.is_target[completion]])
        mismatched_rows.append(Row(row.index, [Tokens(ids, loss_mask)]))
    return mismatched_rows


def main(args: Args | None = None) -> Result:
    with Run(__file__, Settings, args) as run:
        cfg = run.cfg
        model = run.model
        reference = Reference(cfg, model, run.weights)

        def estimate_kl(rows: list[Row]) -> float:
            """KTO's reference point. It is a mean over the whole step, so it is computed before any micro-batch."""
            return max(total_kl(cfg, model, reference, make_mismatched_rows(rows)) / len(rows), 0.0)

        def objective(kl: float, model: Transformer, batch: Batch) -> dict[str, Tensor]:
            reference_logps = reference(batch)
            log_ratio = answer_logps(model, batch) - reference_logps
            is_desirable = batch.per_answer("label") > 0
            margin = cfg.beta * torch.where(is_desirable, log_ratio - kl, kl - log_ratio)
            weight = torch.where(is_desirable, cfg.desirable_weight, cfg.undesirable_weight)
            accuracy = (margin.sign() + 1) / 2  # a tie counts as 0.5
            return {"loss": (weight * torch.sigmoid(-margin)).sum(), "accuracy": accuracy.sum()}

        def evaluate_held_out() -> Metrics:
            rows = run.held_out.take()
            kl = estimate_kl(rows)
            return evaluate(cfg, model, rows, partial(objective, kl), len) | {"kl": kl}

        for step in run.steps(evaluate_held_out):
            rows = run.train.take(step.indices)
            kl = estimate_kl(rows)
            metrics = accumulate(cfg, model, rows, partial(objective, kl), len)
            update(cfg, model, run.optimizer, learning_rate(cfg, step.number, len(run.plan)), metrics["grad_norm"])
            run.end_step(rows, metrics | {"kl": kl})
        return run.finish()


if __name__ == "__main__":
    main()
