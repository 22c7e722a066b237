"""Online DPO: sample completions, score them, and train on each prompt's best against its worst (arXiv:2402.04792).

torchrun --nproc_per_node 2 train_online_dpo.py config/llama.py
python train_online_dpo.py config/sentiment.py --beta=0.05
"""

from torch import Tensor

from batch import Batch, answer_logps
from configurator import RolloutShape
from engine import accumulate, learning_rate, update
from loss import Preference, preference_sums
from model import Transformer
from packing import Row
from reference import Reference, Strategy
from rollout import Compared, Environment, Group, total_kl
from run import Args, Result, Run


class Settings(Preference, Compared):
    section = "online_dpo"
    lr: float = 1e-6
    ref_mem_strategy: Strategy = "copy"

    def get_rollout_shape(self) -> RolloutShape:
        return RolloutShape(self.num_samples, completions_per_row=2)


def select_pairs(groups: list[Group]) -> tuple[list[Row], list[Row]]:
    """Each prompt's best and worst sample, unless they tie; and the unpaired samples, which only count in the KL."""
    pairs = []
    unpaired = []
    for group in groups:
        paired_indices = []
        if not group.is_tied:
            paired_indices = [int(group.scores.argmax()), int(group.scores.argmin())]
            pairs.append(group.pick(*paired_indices))
        unpaired += [group.pick(index) for index in range(len(group.answers)) if index not in paired_indices]
    return pairs, unpaired


def main(args: Args | None = None) -> Result:
    with Run(__file__, Settings, args) as run:
        cfg = run.cfg
        model = run.model
        environment = Environment(cfg, run.chat, run.is_raw)
        reference = Reference(cfg, model, run.weights)

        def objective(model: Transformer, batch: Batch) -> dict[str, Tensor]:
            reference_logps = reference(batch)  # first, while no activations are held
            logps = answer_logps(model, batch)
            return preference_sums(cfg, batch, logps, reference_logps) | {"kl": (logps - reference_logps).sum()}

        for step in run.steps(lambda: environment.evaluate(model, run.held_out, reference, run.notes, run.step)):
            if step.starts_rollout:
                rollout = environment.rollout(model, run.train, step.drawn, step.rollout, cfg.num_samples)
            groups = rollout[step.part]
            pairs, unpaired = select_pairs(groups)
            kl_sum = total_kl(cfg, model, reference, unpaired)
            metrics = accumulate(cfg, model, pairs, objective, count=len)  # with no pairs, nothing is updated
            lr = learning_rate(cfg, step.number, len(run.plan))
            update(cfg, model, run.optimizer, lr, metrics["grad_norm"])
            kl_sum += metrics.pop("kl", 0.0) * len(pairs)
            metrics |= {"objective/kl": kl_sum / len(groups) / cfg.num_samples, "pairs": len(pairs)}
            run.end_step(groups, metrics | environment.metrics(groups))
        return run.finish()


if __name__ == "__main__":
    main()
