"""Direct preference optimisation: prefer the chosen completion to the rejected one by more than the reference does.

torchrun --nproc_per_node 2 train_dpo.py config/llama.py
python train_dpo.py config/llama.py --loss=ipo --lora_rank=16
"""

from torch import Tensor

from batch import Batch, answer_logps
from configurator import Training
from engine import Metrics, accumulate, evaluate, learning_rate, update
from loss import Preference, preference_sums
from model import Transformer
from reference import Reference
from run import Args, Result, Run


class Settings(Preference, Training):
    section = "dpo"
    rows = "pairs"
    lr: float = 1e-6


def main(args: Args | None = None) -> Result:
    with Run(__file__, Settings, args) as run:
        cfg = run.cfg
        model = run.model
        reference = None
        if cfg.uses_reference():
            reference = Reference(cfg, model, run.weights)
            reference.precompute(run.schedule(), is_trained=run.step > 0)  # the schedule is the order of the rows

        def objective(model: Transformer, batch: Batch) -> dict[str, Tensor]:
            """Sums over the micro-batch. The engine divides them by the number of pairs in the whole step."""
            reference_logps = reference(batch) if reference else 0.0  # first, while no activations are held
            return preference_sums(cfg, batch, answer_logps(model, batch), reference_logps)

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
