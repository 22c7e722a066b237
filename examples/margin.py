"""A loss that reads the data: DPO, where each pair must win by its row's `margin` (arXiv:2402.10571).

python train_dpo.py examples/margin.py --data=margins.jsonl --out_dir=out/margin
"""

import torch.nn.functional as F
from torch import Tensor

from loss import Pairs, Preference


def loss(pairs: Pairs, cfg: Preference) -> Tensor:
    target_margin = pairs.margin.new_tensor([float(row["margin"]) for row in pairs.rows])
    return -F.logsigmoid(cfg.beta * pairs.margin - target_margin)
