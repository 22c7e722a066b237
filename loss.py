"""Preference losses. Each maps P pairs to P losses; a function of the same form in a config file works too."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from batch import Batch
from configurator import Function, setting
from errors import UserError
from reference import Referenced

LossName = Literal["sigmoid", "robust", "hinge", "ipo", "sigmoid_norm", "apo_zero", "apo_down", "simpo", "orpo"]
REFERENCE_FREE = ("simpo", "orpo")


class Preference(Referenced):
    """The settings of a script that trains on pairs with one of these losses."""

    help_title = "Preference loss"
    loss: LossName | Function = setting("sigmoid", "a name in loss.py, or fn(pairs, cfg) -> one loss per pair")
    beta: float = setting(0.1, "strength of the regularisation towards the reference model", gt=0)
    label_smoothing: float = setting(0.0, "fraction of labels assumed to be flipped (sigmoid, robust)", ge=0, lt=0.5)
    simpo_gamma: float = setting(0.5, "SimPO's target margin")
    sft_weight: float = setting(0.0, "weight of an added SFT loss on the chosen completions", ge=0)

    def uses_reference(self) -> bool:
        """A script that samples needs the reference under any loss, for the KL that it logs or as a baseline."""
        return self.loss not in REFERENCE_FREE or self.samples_completions()

    def needs_reference_copy(self) -> bool:
        return self.uses_reference() and super().needs_reference_copy()

    def get_ignored_settings(self) -> dict[str, str]:
        ignored = super().get_ignored_settings()
        if not self.uses_reference():
            ignored["ref_model"] = f"{self.loss} has no reference"
        return ignored

    def get_headline_metrics(self) -> list[str]:
        return [*super().get_headline_metrics(), "rewards/accuracies"]

    def explain_collapse(self) -> str:
        return "Lower lr or epochs, or raise beta or sft_weight"

    def check(self) -> None:
        super().check()
        if self.label_smoothing and isinstance(self.loss, str) and self.loss not in ("sigmoid", "robust"):
            raise UserError(f"label_smoothing applies to the sigmoid and robust losses, not to {self.loss}.")


@dataclass
class Pairs:
    """The input of a loss. Every tensor is [P]. Log-probs are summed over a completion's target tokens."""

    chosen: Tensor  # log pi(chosen)
    rejected: Tensor
    chosen_ratio: Tensor  # log pi(chosen) - log pi_ref(chosen)
    rejected_ratio: Tensor
    chosen_length: Tensor  # the number of target tokens
    rejected_length: Tensor
    rows: list[dict[str, Any]]  # each pair's row of the dataset, with all its columns

    @property
    def margin(self) -> Tensor:
        return self.chosen_ratio - self.rejected_ratio

    @property
    def margin_per_token(self) -> Tensor:
        return self.chosen_ratio / self.chosen_length - self.rejected_ratio / self.rejected_length


def sigmoid(pairs: Pairs, cfg: Preference) -> Tensor:
    """DPO (arXiv:2305.18290, eq. 7), with labels smoothed as in conservative DPO."""
    logits = cfg.beta * pairs.margin
    flip_rate = cfg.label_smoothing
    return -(1 - flip_rate) * F.logsigmoid(logits) - flip_rate * F.logsigmoid(-logits)


def robust(pairs: Pairs, cfg: Preference) -> Tensor:
    """Unbiased when a fraction of the labels is flipped (arXiv:2403.00409)."""
    logits = cfg.beta * pairs.margin
    flip_rate = cfg.label_smoothing
    return (-(1 - flip_rate) * F.logsigmoid(logits) + flip_rate * F.logsigmoid(-logits)) / (1 - 2 * flip_rate)


def hinge(pairs: Pairs, cfg: Preference) -> Tensor:
    """No gradient once the margin reaches 1 / beta."""
    return F.relu(1 - cfg.beta * pairs.margin)


def ipo(pairs: Pairs, cfg: Preference) -> Tensor:
    """Regresses the length-normalised margin to 1 / (2 beta)."""
    return (pairs.margin_per_token - 1 / (2 * cfg.beta)) ** 2


def sigmoid_norm(pairs: Pairs, cfg: Preference) -> Tensor:
    """DPO on the length-normalised margin."""
    return -F.logsigmoid(cfg.beta * pairs.margin_per_token)


def apo_zero(pairs: Pairs, cfg: Preference) -> Tensor:
    """Raises the chosen completion and lowers the rejected one: for data that is better than the model."""
    return torch.sigmoid(-cfg.beta * pairs.chosen_ratio) + torch.sigmoid(cfg.beta * pairs.rejected_ratio)


def apo_down(pairs: Pairs, cfg: Preference) -> Tensor:
    """Lowers both completions, the rejected one more: for data that is worse than the model."""
    return torch.sigmoid(cfg.beta * pairs.chosen_ratio) + torch.sigmoid(-cfg.beta * pairs.margin)


def simpo(pairs: Pairs, cfg: Preference) -> Tensor:
    """With no reference, the ratios are the policy's own log-probs. SimPO needs beta near 2."""
    return -F.logsigmoid(cfg.beta * pairs.margin_per_token - cfg.simpo_gamma)


def orpo(pairs: Pairs, cfg: Preference) -> Tensor:
    """The odds-ratio term, with beta as its weight. preference_sums adds ORPO's SFT term."""
    chosen_log_odds = compute_log_odds(pairs.chosen / pairs.chosen_length)
    rejected_log_odds = compute_log_odds(pairs.rejected / pairs.rejected_length)
    return -cfg.beta * F.logsigmoid(chosen_log_odds - rejected_log_odds)


def compute_log_odds(logp: Tensor) -> Tensor:
    """log(p / (1 - p)). The clamp keeps it finite at p = 1."""
    return logp - torch.log(-torch.expm1(logp.clamp(max=-1e-7)))


def wins(margin: Tensor) -> Tensor:
    """The number of positive margins. A tie counts as half."""
    return ((margin.sign() + 1) / 2).sum()


def make_pairs(batch: Batch, logps: Tensor, log_ratios: Tensor) -> Pairs:
    return Pairs(
        chosen=logps[::2],
        rejected=logps[1::2],
        chosen_ratio=log_ratios[::2],
        rejected_ratio=log_ratios[1::2],
        chosen_length=batch.lengths[::2],
        rejected_length=batch.lengths[1::2],
        rows=[row.record.get("row", {}) for row in batch.rows],
    )


def compute_pair_losses(cfg: Preference, pairs: Pairs) -> Tensor:
    """[P], from the function that `cfg.loss` is or names."""
    loss_function = globals()[cfg.loss] if isinstance(cfg.loss, str) else cfg.loss
    losses = loss_function(pairs, cfg)
    if not isinstance(losses, Tensor) or losses.shape != pairs.chosen.shape:
        name = getattr(loss_function, "__name__", loss_function)
        raise UserError(f"loss {name} must return a tensor with one loss per pair.")
    return losses


def preference_sums(cfg: Preference, batch: Batch, logps: Tensor, reference_logps: Tensor | float) -> dict[str, Tensor]:
    """The loss and metrics, summed over a batch of pairs. Both log-probs are [2P]: chosen, rejected, chosen, ..."""
    if cfg.loss in REFERENCE_FREE:
        pairs = make_pairs(batch, logps, log_ratios=logps)
        ranking_margin = pairs.margin_per_token
    else:
        pairs = make_pairs(batch, logps, log_ratios=logps - reference_logps)
        ranking_margin = pairs.margin
    preference_loss = compute_pair_losses(cfg, pairs).sum()
    sums = {"loss": preference_loss}

    sft_weight = cfg.sft_weight
    if cfg.loss == "orpo":
        sft_weight += 1
    if sft_weight:
        # Once the engine has divided by the step's pairs, this is the mean over the step's chosen tokens.
        sft_loss = -pairs.chosen.sum() / batch.mean_length
        sums["loss"] = preference_loss + sft_weight * sft_loss
        sums["loss/preference"] = preference_loss
        sums["loss/sft"] = sft_loss

    return sums | {
        "rewards/accuracies": wins(ranking_margin),
        "rewards/margins": cfg.beta * pairs.margin.sum(),
        "rewards/chosen": cfg.beta * pairs.chosen_ratio.sum(),
        "rewards/rejected": cfg.beta * pairs.rejected_ratio.sum(),
        "logps/chosen": pairs.chosen.sum(),
        "logps/rejected": pairs.rejected.sum(),
    }
