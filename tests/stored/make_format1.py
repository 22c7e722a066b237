"""Writes format1.tar.xz: runs as release 0.2.0 leaves them. Run it in a checkout of commit 48b52a7.

PYTHONPATH=.:tests python make_format1.py format1.tar.xz
"""

import os
import sys
import tarfile
import tempfile
from pathlib import Path

import torch
from conftest import SCRIPTS, make_model, make_pairs, write_jsonl
from transformers import AutoModelForCausalLM

CONFIG = """model, data, eval_fraction, max_new_tokens = "model", "pairs.jsonl", 0.25, 8
batch_size, epochs, save_every, lr, dtype = 6, 2, 3, 1e-3, "float32"
def reward(prompts, completions, rows):
    return [len(text.replace("<|endoftext|>", "")) for text in completions]
"""
RUNS = {
    "dpo": ("dpo", []),
    "bf16": ("sft", ["--dtype=bfloat16", "--lr=1e-5"]),
    "lora": ("sft", ["--lora_rank=2"]),
    "reward": ("reward", []),
    "online": ("online_dpo", []),
}

with tarfile.open(sys.argv[1], "w:xz") as archive, tempfile.TemporaryDirectory() as scratch:
    os.chdir(scratch)
    make_model(Path("model"), hidden_size=16, intermediate_size=32, num_hidden_layers=1, tie_word_embeddings=True)
    AutoModelForCausalLM.from_pretrained("model", dtype=torch.bfloat16).save_pretrained("model")
    rows = make_pairs(14)
    write_jsonl(Path("pairs.jsonl"), [row | {"rejected": row["chosen"]} for row in rows[:2]] + rows[2:])
    Path("config.py").write_text(CONFIG)
    for name, (script, flags) in RUNS.items():
        SCRIPTS[script].main(["config.py", f"--out_dir={name}", *flags])
    for path in sorted(Path().rglob("*")):
        if path.is_file() and path.suffix != ".png":
            if path.suffix == ".json":  # so that the directory can move
                path.write_bytes(path.read_bytes().replace(f"{scratch}/".encode(), b""))
            archive.add(path)
