"""Supervised fine-tuning: maximise the log-prob of the assistant's turns.

python train_sft.py config/llama.py
torchrun --nproc_per_node 2 train_sft.py config/llama.py --lora_rank=16
"""

from torch import Tensor

from batch import Batch, answer_logps
from configurator import Training
from engine import Metrics, accumulate, count_targets, evaluate, learning_rate, update
from model import Transformer
from run import Args, Result, Run


class Settings(Training):
    section = "sft"
    rows = "dialogues"
    lr: float = 2e-5


def objective(model: Transformer, batch: Batch) -> dict[str, Tensor]:
    """A sum over the micro-batch. The engine divides it by the number of target tokens in the whole step."""
    return {"loss": -answer_logps(model, batch).sum()}


def main(args: Args | None = None) -> Result:
    with Run(__file__, Settings, args) as run:
        cfg = run.cfg
        model = run.model

        def evaluate_held_out() -> Metrics:
            return evaluate(cfg, model, run.held_out.take(), objective, count=count_targets)

        for step in run.steps(evaluate_held_out):
            rows = run.train.take(step.indices)
            metrics = accumulate(cfg, model, rows, objective, count=count_targets)
            lr = learning_rate(cfg, step.number, len(run.plan))
            update(cfg, model, run.optimizer, lr, metrics["grad_norm"])
            run.end_step(rows, metrics)
        return run.finish()


if __name__ == "__main__":
    main()
