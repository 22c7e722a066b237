"""Writes released_scripts.tar.xz: the scripts and examples of release 0.3.0, and the metrics that they gave there.

Run it in a checkout of commit a8dbc0b:

PYTHONPATH=.:tests python make_released_scripts.py released_scripts.tar.xz
"""

import json
import os
import runpy
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from conftest import make_model, make_pairs, write_jsonl

COMMON_CONFIG = """model = "model"
data = "pairs.jsonl"
eval_data = "held_out.jsonl"
cache_dir = "cache"
dtype = "float32"
batch_size = 4
lr = 1e-3
max_new_tokens = 8


def reward(prompts, completions, rows):
    return [len(text) / 10 for text in completions]
"""
# Name -> the script, and its arguments after common.py.
CASES = {
    "sft": ["train_sft.py"],
    "sft_lora": ["train_sft.py", "--lora_rank=2"],
    "dpo": ["train_dpo.py", "--sft_weight=0.5"],
    "reward": ["train_reward.py"],
    "online_dpo": ["train_online_dpo.py", "--num_samples=3"],
    "grpo": ["train_grpo.py", "--num_samples=4"],
    "grpo_reused": ["train_grpo.py", "--num_samples=4", "--beta=0.1", "--rollout_epochs=2", "--max_steps=4"],
    "rloo": ["examples/train_rloo.py"],
    "distill": ["examples/train_distill.py", "--teacher=teacher"],
    "kto": ["examples/train_kto.py", "--data=labelled.jsonl", "--eval_data=labelled.jsonl"],
    # DPOP's gradient is discontinuous where the policy equals the reference, so the reference is another model.
    "dpop": ["train_dpo.py", "examples/dpop.py", "--ref_model=teacher"],
    "margin": ["train_dpo.py", "examples/margin.py"],
    "muon": ["train_sft.py", "examples/muon.py"],
    "adamw8bit": ["train_sft.py", "examples/adamw8bit.py"],
    "gsm8k": [
        "train_online_dpo.py",
        "examples/gsm8k.py",
        "--model=model",
        "--data=sums.jsonl",
        "--eval_data=sums.jsonl",
        "--max_new_tokens=8",
        "--num_samples=32",
        "--batch_size=10",
    ],
}


def write_inputs(checkout):
    for path in [*checkout.glob("train_*.py"), *checkout.glob("examples/*.py")]:
        copy = Path("scripts") / path.relative_to(checkout)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "tie_word_embeddings": True}
    make_model(Path("model"), **shape)
    make_model(Path("teacher"), seed=1, **shape)
    pairs = [row | {"margin": index / 4} for index, row in enumerate(make_pairs(14))]
    write_jsonl(Path("pairs.jsonl"), pairs[:10])
    write_jsonl(Path("held_out.jsonl"), pairs[10:])
    labelled = [{"prompt": row["prompt"], "completion": row["chosen"], "label": i % 2} for i, row in enumerate(pairs)]
    write_jsonl(Path("labelled.jsonl"), labelled)
    write_jsonl(Path("sums.jsonl"), [{"question": f"what is {i}", "answer": f"#### {i}"} for i in range(10)])
    Path("common.py").write_text(COMMON_CONFIG)


def run_case(name, script, *args):
    script = f"scripts/{script}"
    args = ["common.py", *(f"scripts/{arg}" if arg.endswith(".py") else arg for arg in args), f"--out_dir=out/{name}"]
    runpy.run_path(os.path.abspath(script))["main"](args)
    lines = Path("out", name, "metrics.jsonl").read_text().splitlines()
    return {"script": script, "args": args, "metrics": [json.loads(line) for line in lines]}


def main():
    checkout = Path.cwd()
    with tarfile.open(sys.argv[1], "w:xz") as archive, tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        write_inputs(checkout)
        input_paths = [path for path in sorted(Path().rglob("*")) if path.is_file()]
        cases = {name: run_case(name, *command) for name, command in CASES.items()}
        Path("cases.json").write_text(json.dumps(cases, indent=1))
        for path in [*input_paths, Path("cases.json")]:
            archive.add(path)


if __name__ == "__main__":
    main()
