"""Export the live, sharded model to final/ and adapter/."""

from pathlib import Path

from torch import Tensor

from configurator import Training
from formats.chat import ChatRenderer
from model import Transformer
from ops import distributed
from ops.dtensor import gather_full_tensor
from pretrained.hub import pin_revision
from pretrained.weights import PretrainedWeights
from pretrained.writer import ExportMetadata, write_model
from run.inputs import find_new_token


def make_export_metadata(
    cfg: Training, model: Transformer, chat: ChatRenderer, model_digest: str, is_raw: bool
) -> ExportMetadata:
    lora_scale = None
    if cfg.lora_rank and cfg.lora_alpha:
        lora_scale = cfg.lora_alpha / cfg.lora_rank
    return ExportMetadata(
        model=pin_revision(cfg.model),
        model_digest=model_digest,
        seed=cfg.seed,
        is_reward_model=cfg.scalar_head,
        lora_scale=lora_scale,
        new_token=find_new_token(chat, is_raw),
        template=None if is_raw else chat.template.source,
        stop_ids=chat.tokenizer.eos_ids if is_raw else chat.stop_ids,
        trained={name: list(parameter.shape) for name, parameter in model.get_trainable_parameters().items()},
        dtype=cfg.dtype,
        quantized=cfg.quantize,
    )


def export_model(
    directory: Path, model: Transformer, metadata: ExportMetadata, weights: PretrainedWeights, chat: ChatRenderer
) -> None:
    """Rank 0 writes, and every rank joins the all-gather of each parameter. If the write fails, every rank raises."""
    remaining_parameters = dict(model.get_trainable_parameters())

    def gather_parameter(name: str) -> Tensor:
        return gather_full_tensor(remaining_parameters.pop(name), model.dtype).cpu()

    def write_or_gather() -> None:
        try:
            if distributed.get_rank() == 0:
                write_model(directory, metadata, weights, chat.tokenizer, gather_parameter, model.dtype)
        finally:  # also on rank 0 after a failure, since the other ranks are waiting in these collectives
            for parameter in remaining_parameters.values():
                gather_full_tensor(parameter, model.dtype)

    distributed.run_on_all_ranks(write_or_gather)
