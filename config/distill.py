"""Distil SmolLM2-360M-Instruct into the base SmolLM2-135M on the sample prompts. For examples/train_distill_kl.py."""

from pathlib import Path

model = "HuggingFaceTB/SmolLM2-135M"
data = Path(__file__).parents[1] / "sample" / "concise.jsonl"
eval_fraction = 0.16
batch_size = 8
max_new_tokens = 32

distill = {"teacher": "HuggingFaceTB/SmolLM2-360M-Instruct", "num_samples": 1, "lr": 1e-4}
