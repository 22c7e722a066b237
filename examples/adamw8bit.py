"""AdamW with its state in 8 bits: 10 bytes per trained parameter instead of 16. Needs bitsandbytes.

python train_sft.py config/llama.py examples/adamw8bit.py --out_dir=out/8bit
"""

import bitsandbytes
import torch
from torch import Tensor

import shard
from configurator import Training
from errors import UserError


def optimizer(parameters: dict[str, Tensor], cfg: Training) -> torch.optim.Optimizer:
    if shard.world_size() > 1 or cfg.cpu_offload:
        raise UserError("bitsandbytes' optimizers cannot step sharded weights. Use one process, without cpu_offload.")
    return bitsandbytes.optim.AdamW8bit(parameters.values(), lr=cfg.lr, weight_decay=cfg.weight_decay)
