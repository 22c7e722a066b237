"""A new script: REINFORCE, with the mean reward of a prompt's other completions as the baseline (RLOO).

python -m examples.train_rloo config/llama.py --temperature=1
torchrun --nproc_per_node 2 -m examples.train_rloo examples/gsm8k.py
"""

from torch import Tensor

from batch import Batch, answer_logps
from configurator import setting
from engine import accumulate, learning_rate, update
from errors import UserError
from model import Transformer
from reference import Reference, Referenced, Strategy
from rollout import Compared, Environment
from run import Args, Result, Run


class Settings(Referenced, Compared):
    section = "online_dpo"
    lr: float = 1e-6
    ref_mem_strategy: Strategy = "copy"
    beta: float = setting(0.1, "weight of the KL penalty", ge=0)

    def check(self) -> None:
        super().check()
        if self.temperature != 1 or self.top_p != 1 or self.top_k != 0:
            raise UserError("RLOO needs samples from the policy itself: temperature=1, top_p=1 and top_k=0.")
        if self.rollout_batches > 1 or self.rollout_epochs > 1:
            raise UserError("RLOO needs on-policy samples: rollout_batches=1 and rollout_epochs=1.")


def main(args: Args | None = None) -> Result:
    with Run(__file__, Settings, args) as run:
        cfg = run.cfg
        model = run.model
        group_size = cfg.num_samples
        environment = Environment(cfg, run.chat, run.is_raw)
        reference = Reference(cfg, model, run.weights)

        def objective(model: Transformer, batch: Batch) -> dict[str, Tensor]:
            """Tensors are [prompts, group_size]: a row holds all of a prompt's completions, and is never split."""
            reference_logps = reference(batch).view(-1, group_size)
            logps = answer_logps(model, batch).view(-1, group_size)
            kl = logps.detach() - reference_logps
            rewards = batch.per_answer("score").view(-1, group_size) - cfg.beta * kl
            baselines = (rewards.sum(1, keepdim=True) - rewards) / (group_size - 1)
            loss = -(rewards - baselines) * logps
            return {"loss": loss.sum() / group_size, "objective/kl": kl.sum() / group_size}

        for step in run.steps(lambda: environment.evaluate(model, run.held_out, reference, run.notes, run.step)):
            groups = environment.rollout(model, run.train, step.indices, step.rollout, group_size)
            metrics = accumulate(cfg, model, groups, objective, len)
            update(cfg, model, run.optimizer, learning_rate(cfg, step.number, len(run.plan)), metrics["grad_norm"])
            run.end_step(groups, metrics | environment.metrics(groups))
        return run.finish()


if __name__ == "__main__":
    main()
