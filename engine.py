"""One optimizer step, with the same result however its rows are split over ranks and micro-batches.

An objective returns sums over a micro-batch. Only this file divides, and always by a count over the whole step, so
gradient accumulation is exact.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

import shard
from batch import Batch
from configurator import Config, Training
from errors import NonFiniteLossError, UserError
from model import Transformer
from ops.distributed import all_gather_object, all_reduce_sum, get_rank, world_size
from ops.dtensor import get_local_shard
from ops.host import get_local_world_size
from packing import Row, count_row_tokens, get_sequences, in_batches, plan_micro_batches


@dataclass
class Mean:
    """A metric with its own divisor. The step logs the sum of the totals over the sum of the counts."""

    total: Tensor
    count: Tensor | int


Objective = Callable[[Transformer, Batch], Mapping[str, Tensor | Mean]]  # "loss" and any metrics, summed over the batch
NormalizerFn = Callable[[Sequence[Row]], int]  # the divisor of those sums: `len` or `count_targets`
ForwardFn = Callable[[Transformer, Batch], Tensor]  # a number per sequence or per target, such as answer_logps
Metrics = dict[str, float]
EVALUATION_ROWS = 256  # planned into micro-batches at a time


def count_targets(rows: Sequence[Row]) -> int:
    """The number of tokens that the rows' loss masks select."""
    return sum(int(sequence.is_target.sum()) for sequence in get_sequences(rows))


def accumulate(
    cfg: Config, model: Transformer, rows: Sequence[Row], objective: Objective, count: NormalizerFn
) -> Metrics:
    """Accumulate the gradient of the step's loss, which is the sum over all rows divided by count(rows).

    Every rank passes all of the step's rows. Returns the objective's means and `grad_norm`.
    """
    if not rows:
        return {"loss": 0.0, "grad_norm": 0.0}
    normalizer = count(rows)
    sums = MetricSums()
    for batch, is_last in iter_local_micro_batches(cfg, model, [rows]):
        shard.set_gradient_sync(model, cfg, is_last)
        outputs = objective(model, batch)
        loss = outputs["loss"]
        if isinstance(loss, Mean):
            raise UserError("an objective's loss must be a sum, not a Mean. Pass its divisor to accumulate as `count`.")
        (loss / normalizer).backward()
        sums.add(outputs)
    metrics = sums.all_reduce_means(normalizer)
    metrics["grad_norm"] = compute_gradient_norm(cfg, model)
    check_finite(model, rows, metrics)
    return metrics


def update(cfg: Training, model: Transformer, optimizers: list[Optimizer], lr: float, grad_norm: float) -> None:
    """Clip the gradient, step the optimizers, and clear the gradient. A parameter with no gradient is unchanged."""
    if 0 < cfg.grad_clip < grad_norm:
        torch.nn.utils.clip_grads_with_norm_(model.parameters(), cfg.grad_clip, torch.tensor(grad_norm))
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = lr * group["lr_ratio"]
        optimizer.step()
    model.zero_grad()


@torch.no_grad()
def evaluate(
    cfg: Config, model: Transformer, rows: Sequence[Row], objective: Objective, count: NormalizerFn
) -> Metrics:
    """The objective's means over the rows, with no gradient."""
    if not rows:
        return {"loss": 0.0}
    sums = MetricSums()
    for batch, _ in iter_local_micro_batches(cfg, model, in_batches(rows, EVALUATION_ROWS)):
        sums.add(objective(model, batch))
    shard.reshard(model)
    return sums.all_reduce_means(count(rows))


@torch.no_grad()
def attach(cfg: Config, model: Transformer, name: str, read: ForwardFn, *steps: Sequence[Row]) -> None:
    """Store the results of read(model, batch) as each row's `values[name]`, on every rank.

    Each step's rows run in the same micro-batches that training will use, so that even bf16 rounds identically.
    """
    rows = list({id(row): row for step in steps for row in step}.values())
    row_numbers = {id(row): number for number, row in enumerate(rows)}
    # Queue all forward passes before reading any result, which would synchronize with the GPU.
    results = [(batch.rows, read(model, batch)) for batch, _ in iter_local_micro_batches(cfg, model, steps)]
    shard.reshard(model)

    local_values = {}
    for batch_rows, result in results:
        entries = iter(split_by_sequence(result.float().cpu().numpy(), batch_rows))
        for row in batch_rows:
            local_values[row_numbers[id(row)]] = [next(entries) for _ in row.answers]
    for rank_values in all_gather_object(local_values):
        for number, values in rank_values.items():
            rows[number].values[name] = values


def split_by_sequence(values: np.ndarray, rows: Sequence[Row]) -> list[np.ndarray]:
    """[A] or [N] -> for each sequence a number, or an array over its targets."""
    target_counts = [sequence.is_target.sum() for sequence in get_sequences(rows)]
    if len(values) == len(target_counts):
        return list(values)
    return np.split(values, np.cumsum(target_counts)[:-1])


def iter_local_micro_batches(
    cfg: Config, model: Transformer, steps: Sequence[Sequence[Row]]
) -> Iterator[tuple[Batch, bool]]:
    """This rank's micro-batches of each step's rows, and whether each is the last of its step."""
    first_lengths = [int(row.answers[0].is_target.sum()) for rows in steps for row in rows]
    mean_length = sum(first_lengths) / max(len(first_lengths), 1)
    is_sampled = cfg.get_rollout_shape() is not None
    for rows in steps:
        plan = plan_micro_batches(rows, cfg.micro_batch_tokens, world_size())
        micro_batch_count = len(plan[0])
        for i in range(micro_batch_count):
            max_tokens = max(count_row_tokens(micro_batches[i]) for micro_batches in plan)
            batch = Batch(plan[get_rank()][i], model.device, mean_length, max_tokens, is_sampled)
            yield batch, i == micro_batch_count - 1


class MetricSums:
    """An objective's outputs over a step's micro-batches. They stay on the device until the step ends."""

    def __init__(self) -> None:
        self.totals: dict[str, Tensor] = {}
        self.counts: dict[str, Tensor] = {}  # of the metrics that have their own divisor

    def add(self, outputs: Mapping[str, Tensor | Mean]) -> None:
        for name, output in outputs.items():
            total = output.total if isinstance(output, Mean) else output
            total = total.detach().double()
            self.totals[name] = self.totals.get(name, 0) + total
            if isinstance(output, Mean):
                self.counts[name] = self.counts.get(name, torch.zeros_like(total)) + output.count

    def all_reduce_means(self, normalizer: int) -> Metrics:
        """This is where a step first waits for the GPU. A Mean whose count is 0 is left out."""
        reduced = all_reduce_sum(torch.stack([*self.totals.values(), *self.counts.values()])).tolist()
        totals = dict(zip(self.totals, reduced, strict=False))
        counts = dict(zip(self.counts, reduced[len(totals) :], strict=True))
        means = {}
        for name, total in totals.items():
            if name not in counts:
                means[name] = total / normalizer if normalizer else math.nan
            elif counts[name]:
                means[name] = total / counts[name]
        return means


def compute_gradient_norm(cfg: Config, model: Transformer) -> float:
    """Not torch's get_total_norm: on a CPU that is 0.2% low on an embedding matrix, so it depends on the sharding."""
    squared_norms = []
    for parameter in model.parameters():
        if parameter.grad is not None:
            gradient = get_local_shard(parameter.grad).view(-1)
            squared_norms.append(torch.dot(gradient, gradient))
    total = all_reduce_sum(torch.stack(squared_norms).double().sum()).item()
    if cfg.hybrid_shard:  # every node holds a replica of the gradient
        total /= world_size() // get_local_world_size()
    return math.sqrt(total)


def check_finite(model: Transformer, rows: Sequence[Row], metrics: Metrics) -> None:
    """A gradient that is not finite must reach neither the weights nor a checkpoint."""
    if math.isfinite(metrics["loss"]) and math.isfinite(metrics["grad_norm"]):
        return
    model.zero_grad()
    locations = dict.fromkeys(row.record.get("where", f"row {row.index}") for row in rows)
    raise NonFiniteLossError(
        f"has loss {metrics['loss']} and gradient norm {metrics['grad_norm']}, and was not applied. "
        f"Is lr too high? Its rows: {'; '.join(locations)}"
    )


def learning_rate(cfg: Training, step: int, n_steps: int) -> float:
    """The schedule, for `step` from 1 to `n_steps`. No step has a rate of zero, which would waste its rows."""
    if step <= cfg.warmup_steps:
        return cfg.lr * step / cfg.warmup_steps
    progress = (step - 1 - cfg.warmup_steps) / (n_steps - cfg.warmup_steps)
    if cfg.lr_schedule == "linear":
        return cfg.lr * (1 - progress)
    if cfg.lr_schedule == "cosine":
        return cfg.lr * (1 + math.cos(math.pi * progress)) / 2
    return cfg.lr


def adamw(parameters: dict[str, Tensor], cfg: Training) -> Optimizer:
    """The default optimizer, with weight decay on matrices only."""
    matrices = [parameter for parameter in parameters.values() if parameter.ndim > 1]
    vectors = [parameter for parameter in parameters.values() if parameter.ndim == 1]
    groups = [{"params": matrices, "weight_decay": cfg.weight_decay}, {"params": vectors, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, lr=cfg.lr, betas=(0.9, 0.999), eps=1e-8, fused=True)


def make_optimizer(cfg: Training, model: Transformer) -> list[Optimizer]:
    parameters = model.get_trainable_parameters()
    result = (cfg.optimizer or adamw)(dict(parameters), cfg)
    optimizers = list(result) if isinstance(result, list | tuple) else [result]
    if not all(isinstance(optimizer, Optimizer) for optimizer in optimizers):
        raise UserError("optimizer must return a torch optimizer, or a list of them.")

    group_counts: Counter[int] = Counter()
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group_counts.update(id(parameter) for parameter in group["params"])
            group["lr_ratio"] = float(group["lr"]) / cfg.lr if cfg.lr else 1.0  # `update` scales the schedule by it
    for name, parameter in parameters.items():
        if group_counts[id(parameter)] != 1:
            raise UserError(
                f"optimizer: {name} is in {group_counts[id(parameter)]} groups, and must be in exactly one. "
                "To freeze it, give its group lr=0."
            )
    return optimizers
