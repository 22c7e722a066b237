"""Another optimizer: Muon for the layers' matrices, and AdamW for the rest. For every script.

python train_sft.py config/llama.py examples/muon.py --out_dir=out/muon
"""

import torch
from torch import Tensor

from configurator import Training
from engine import adamw


def optimizer(parameters: dict[str, Tensor], cfg: Training) -> list[torch.optim.Optimizer]:
    muon_parameters = {}
    adamw_parameters = {}
    for name, parameter in parameters.items():
        if parameter.ndim == 2 and name.startswith("layers."):
            muon_parameters[name] = parameter
        else:
            adamw_parameters[name] = parameter

    # match_rms_adamw scales Muon's update so that AdamW's learning rate suits it too.
    muon = torch.optim.Muon(muon_parameters.values(), cfg.lr, cfg.weight_decay, adjust_lr_fn="match_rms_adamw")
    if not adamw_parameters:  # under LoRA, every trained parameter is a matrix in a layer
        return [muon]
    return [muon, adamw(adamw_parameters, cfg)]
