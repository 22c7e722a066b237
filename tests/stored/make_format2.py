"""Write format2.tar.xz: finished runs as commit a8dbc0b stores them. Run it from a checkout of that commit.

PYTHONPATH=$PWD:$PWD/tests python make_format2.py format2.tar.xz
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
batch_size, epochs, save_every, lr, dtype, seed = 6, 2, 3, 1e-3, "float32", 1
def reward(prompts, completions, rows):
    return [len(text) for text in completions]
"""
RUNS = {
    "dpo": ("dpo", []),
    "lora": ("sft", ["--lora_rank=2"]),
    "online": ("online_dpo", []),
}

with tarfile.open(sys.argv[1], "w:xz") as archive, tempfile.TemporaryDirectory() as working_directory:
    os.chdir(working_directory)
    make_model(Path("model"), hidden_size=16, intermediate_size=32, num_hidden_layers=1, tie_word_embeddings=True)
    AutoModelForCausalLM.from_pretrained("model", dtype=torch.bfloat16).save_pretrained("model")
    rows = make_pairs(14)
    for row in rows[:2]:  # DPO drops these, and format 2 counts dropped prompts in its held-out split
        row["rejected"] = row["chosen"]
    write_jsonl(Path("pairs.jsonl"), rows)
    Path("config.py").write_text(CONFIG)
    for name, (script, flags) in RUNS.items():
        SCRIPTS[script].main(["config.py", f"--out_dir={name}", "--cache_dir=cache", *flags])
    for path in sorted(Path().rglob("*")):
        if not path.is_file() or path.suffix == ".png" or path.parts[0] == "cache":
            continue
        if path.suffix == ".json":  # relative paths, so that the archive can be extracted anywhere
            path.write_bytes(path.read_bytes().replace(f"{working_directory}/".encode(), b""))
        archive.add(path)
