"""Export a checkpoint as a Hugging Face directory (final/) and, under LoRA, a PEFT adapter (adapter/).

python export.py out/dpo/checkpoints/step_000200 exported/
python export.py out/dpo/final exported/ --dtype=bfloat16      # round an fp32 model without losing its updates

A training run exports its last step by itself. The same command finishes an export that was interrupted.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from configurator import get_cli_args
from errors import UserError
from files import read_json, write_json
from pretrained.tensor_files import get_file_stats
from pretrained.tokenizer import load_tokenizer
from pretrained.weights import PretrainedWeights
from pretrained.writer import ExportMetadata, write_model
from run import checkpoint

RECORD_NAME = "export.json"  # written first, to identify the export that owns final/ and adapter/ beside it


def read_metadata(source: Path) -> ExportMetadata:
    if not (source / "config.json").exists():
        return ExportMetadata.from_json(checkpoint.read_state(source)["recipe"])
    model = str(source)
    is_reward_model = PretrainedWeights(model).arch.scalar_head
    return ExportMetadata(model, is_reward_model=is_reward_model, stop_ids=load_tokenizer(model).eos_ids)


def describe_export(source: Path, dtype_name: str) -> dict[str, Any]:
    source_files = sorted(path for path in source.iterdir() if path.is_file())
    return {"source": str(source.resolve()), "source_file_stats": get_file_stats(source_files), "dtype": dtype_name}


def check_output_directory(output_directory: Path, record: dict[str, Any]) -> None:
    """Reject a directory that holds a run, or a model that this same export did not write."""
    if output_directory.is_file():
        raise UserError(f"{output_directory} is a file. Name an output directory.")
    if read_json(output_directory / RECORD_NAME) == record:
        return
    for name in ("final", "adapter", "run.json", RECORD_NAME):
        if (output_directory / name).exists():
            raise UserError(f"{output_directory} already holds {name}. Name a new output directory.")


def export_model(source: Path, output_directory: Path, dtype_name: str | None = None) -> None:
    metadata = read_metadata(source)
    dtype_name = dtype_name or metadata.dtype
    record = describe_export(source, dtype_name)
    check_output_directory(output_directory, record)
    if (output_directory / "final").exists():  # written last, so this export is complete
        return

    weights = PretrainedWeights(metadata.model, metadata.seed, metadata.is_reward_model)
    if metadata.lora_scale is not None and weights.digest != metadata.model_digest:
        raise UserError(f"{metadata.model} has changed since this checkpoint's adapter was trained on it.")
    tokenizer = load_tokenizer(metadata.model)

    def load_tensor(name: str) -> Tensor:
        tensor = torch.empty(metadata.trained[name])
        checkpoint.load_tensors(source, {f"model.{name}": tensor})
        return tensor.to(getattr(torch, metadata.dtype))

    try:
        write_json(output_directory / RECORD_NAME, record)
    except OSError as error:
        raise UserError(f"could not write to {output_directory} ({error}).") from None
    write_model(output_directory, metadata, weights, tokenizer, load_tensor, getattr(torch, dtype_name))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", type=Path, help="a checkpoint, or a model directory")
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], help="default: the run's compute dtype")
    args = parser.parse_args(get_cli_args())
    export_model(args.source, args.output_directory, args.dtype)
    print(f"the model is in {args.output_directory / 'final'}")


if __name__ == "__main__":
    main()
