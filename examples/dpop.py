"""A new loss: DPO-Positive, which also penalises a chosen completion that is less likely than under the reference.

python train_dpo.py config/llama.py examples/dpop.py --sft_weight=0 --dpop_weight=5 --out_dir=out/dpop
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from configurator import setting
from loss import Pairs

dpop_weight = setting(5.0, "weight of the penalty on a chosen completion that has become less likely", ge=0)


def loss(pairs: Pairs, cfg: Any) -> Tensor:
    penalty = F.relu(-pairs.chosen_ratio)
    return -F.logsigmoid(cfg.beta * (pairs.margin - cfg.dpop_weight * penalty))
