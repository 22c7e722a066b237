"""Parameters that a fork adds to model.py are trained, exported and reloaded, with no edit to any other file."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, Config, Trainer, compute_hf_logps, load_model, read_metrics
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from data import prepare_dataset
from errors import UserError
from formats.chat import ChatRenderer
from pretrained.architecture import strip_custom_prefix
from pretrained.tokenizer import load_tokenizer

# The MLP becomes output_gate * mlp(x) + skip_proj(x): one bare parameter and one module.
MODEL_EDITS = {
    "        self.down_proj = Linear(": (
        "        self.output_gate = nn.Parameter(torch.ones(arch.hidden_size))\n"
        "        self.skip_proj = Linear(arch.hidden_size, arch.hidden_size, False)\n"
        "        self.down_proj = Linear("
    ),
    "return self.down_proj(": "return self.skip_proj(x) + self.output_gate.to(x.dtype) * self.down_proj(",
}
GATE_KEY = "model.layers.0.mlp.output_gate"
# Runs in the fork's directory, whose model.py comes first on sys.path.
DRIVER = """
import json, sys
from pathlib import Path
sys.path.insert(1, sys.argv[1])
import export, run, train_dpo, train_sft
from errors import UserError
from pretrained.weights import PretrainedWeights
from safetensors.torch import load_file, save_file

job = json.loads(sys.argv[2])
for args in job["runs"]:
    train_sft.main(args)
for args in job["dpo_runs"]:
    train_dpo.main(args)
export.export_model(Path(job["checkpoint"]), Path("exported"))

errors = {}
export.export_model(Path(job["final"]), Path("damaged"))
tensors = {key: tensor.clone() for key, tensor in load_file("damaged/final/model.safetensors").items()}
for missing_key in job["missing_keys"]:
    save_file({key: tensors[key] for key in tensors if key != missing_key}, "damaged/final/model.safetensors")
    try:
        PretrainedWeights("damaged/final").validate_parameter_shapes()
    except UserError as error:
        errors[missing_key] = str(error)
Path("errors.json").write_text(json.dumps(errors))
"""


@pytest.fixture(scope="module")
def fork(tmp_path_factory, tiny, pairs):
    """The fork's directory, after runs that each write to a subdirectory of it."""
    directory = tmp_path_factory.mktemp("fork")
    source = (ROOT / "model.py").read_text()
    for old, new in MODEL_EDITS.items():
        assert source.count(old) == 1
        source = source.replace(old, new)
    (directory / "model.py").write_text(source)

    trainer = Trainer(directory, tiny, pairs)
    runs = {
        "full": {},
        "lora": dict(lora_rank=2),
        "from_final": dict(model=directory / "full/final"),
        "from_adapter": dict(model=directory / "lora/adapter", lora_rank=2),
        "from_stacked_adapter": dict(model=directory / "from_adapter/adapter"),
    }
    dpo_runs = {"implicit_reference": {}, "explicit_reference": dict(ref_model=directory / "full/final")}
    dpo_settings = dict(model=directory / "full/final", lora_rank=2, ref_mem_strategy="copy")
    common = dict(eval_data=pairs, lr=1e-2, max_steps=2, show_samples=0)
    job = {
        "runs": [trainer.args(out_dir=directory / name, **common, **settings)[1] for name, settings in runs.items()],
        "dpo_runs": [
            trainer.args(out_dir=directory / name, **common, **dpo_settings, **settings)[1]
            for name, settings in dpo_runs.items()
        ],
        "checkpoint": "lora/checkpoints/step_000002",
        "final": "full/final",
        "missing_keys": ["model.norm.weight", GATE_KEY],
    }
    command = [sys.executable, "-c", DRIVER, str(ROOT), json.dumps(job)]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return directory


def load_reference_model(final, scratch_directory):
    """The export's stock weights in transformers, with the fork's arithmetic in forward hooks."""
    directory = shutil.copytree(final, scratch_directory / "stock")
    config = strip_custom_prefix(json.loads((final / "config.json").read_text()))
    (directory / "config.json").write_text(json.dumps(config))
    tensors = load_file(final / "model.safetensors")
    stock_tensors = {key: tensor for key, tensor in tensors.items() if key not in config["custom_parameters"]}
    save_file(stock_tensors, directory / "model.safetensors", {"format": "pt"})

    model = AutoModelForCausalLM.from_pretrained(directory).eval()
    for i, layer in enumerate(model.model.layers):
        layer.mlp.output_gate = tensors[f"model.layers.{i}.mlp.output_gate"]
        layer.mlp.skip_weight = tensors[f"model.layers.{i}.mlp.skip_proj.weight"]
        layer.mlp.register_forward_hook(lambda mlp, inputs, y: inputs[0] @ mlp.skip_weight.T + mlp.output_gate * y)
    return model


@pytest.mark.parametrize("run_name", ["full", "lora", "from_adapter"])
def test_export_holds_trained_custom_parameters(fork, pairs, tmp_path, run_name):
    final = fork / run_name / "final"
    gate = load_file(final / "model.safetensors")[GATE_KEY]
    assert 1e-3 < (gate - 1).abs().mean() < 0.1

    chat = ChatRenderer(load_tokenizer(str(final)))
    rows = prepare_dataset(str(pairs), Config(cache_dir=str(tmp_path)), chat, "dialogues").take()
    sequences = [row.answers[0] for row in rows]
    with torch.no_grad():
        total_logp = compute_hf_logps(load_reference_model(final, tmp_path), sequences).sum().item()
    expected_loss = -total_logp / sum(sequence.is_target.sum() for sequence in sequences)
    assert read_metrics(fork / run_name)[-1]["eval/loss"] == pytest.approx(expected_loss, rel=1e-5)


@pytest.mark.parametrize(
    "first_run, second_run",
    [("full", "from_final"), ("lora", "from_adapter"), ("from_adapter", "from_stacked_adapter")],
)
def test_export_reloads_with_same_loss(fork, first_run, second_run):
    expected = read_metrics(fork / first_run)[-1]["eval/loss"]
    assert read_metrics(fork / second_run)[0]["eval/start/loss"] == pytest.approx(expected, rel=1e-5)


def test_lora_reference_keeps_initial_custom_parameters(fork):
    expected = read_metrics(fork / "explicit_reference")[-1]["eval/rewards/chosen"]
    assert abs(expected) > 1e-3
    assert read_metrics(fork / "implicit_reference")[-1]["eval/rewards/chosen"] == pytest.approx(expected, rel=1e-5)


def test_checkpoint_exports_custom_parameters(fork):
    actual = load_file(fork / "exported/final/model.safetensors")
    torch.testing.assert_close(actual, load_file(fork / "lora/final/model.safetensors"), rtol=0, atol=0)


def test_missing_weight_is_still_an_error(fork):
    errors = json.loads((fork / "errors.json").read_text())
    for key in ("model.norm.weight", GATE_KEY):
        assert f"the weights have no {key}" in errors[key]


def test_export_is_not_mistaken_for_stock_model(fork, tiny):
    with pytest.raises(ValueError, match="custom_llama"):
        AutoModelForCausalLM.from_pretrained(fork / "full/final")
    with pytest.raises((KeyError, ValueError), match="CUSTOM_LORA"):
        PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny), fork / "lora/adapter")
    for path in ("full/final", "lora/adapter"):
        with pytest.raises(UserError, match="output_gate, which is not a parameter in model.py"):
            load_model(fork / path)
