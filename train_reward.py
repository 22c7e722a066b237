"""A Bradley-Terry reward model: score the chosen completion above the rejected one. Online scripts take it as --reward.

python train_reward.py config/llama.py
"""

import torch.nn.functional as F
from torch import Tensor

from batch import Batch, answer_scores
from configurator import Training
from engine import Metrics, accumulate, evaluate, learning_rate, update
from loss import wins
from model import Transformer
from run import Args, Result, Run


class Settings(Training):
    section = "reward_model"
    rows = "pairs"
    scalar_head = True
    unused = ("max_new_tokens", "rollout_tokens")
    lr: float = 2e-5

    def get_headline_metrics(self) -> list[str]:
        return ["loss", "accuracy"]


def objective(model: Transformer, batch: Batch) -> dict[str, Tensor]:
    """Sums over the micro-batch. The engine divides them by the number of pairs in the whole step."""
    scores = answer_scores(model, batch)  # chosen, rejected, chosen, ...
    margins = scores[::2] - scores[1::2]
    return {"loss": -F.logsigmoid(margins).sum(), "accuracy": wins(margins), "margin": margins.sum()}


def main(args: Args | None = None) -> Result:
    with Run(__file__, Settings, args) as run:
        cfg = run.cfg
        model = run.model

        def evaluate_held_out() -> Metrics:
            return evaluate(cfg, model, run.held_out.take(), objective, count=len)

        for step in run.steps(evaluate_held_out):
            pairs = run.train.take(step.indices)
            metrics = accumulate(cfg, model, pairs, objective, count=len)
            lr = learning_rate(cfg, step.number, len(run.plan))
            update(cfg, model, run.optimizer, lr, metrics["grad_norm"])
            run.end_step(pairs, metrics)
        return run.finish()


if __name__ == "__main__":
    main()
