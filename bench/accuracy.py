"""A real model against transformers: logits and greedy completions in fp32, and the error of bf16 log-probs.

python -m bench.accuracy PAIRS_FILE [--model=...]
"""

import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from batch import Batch, answer_logps
from bench.models import load_frozen_model
from configurator import Sampling, load_config
from data import load_chat, prepare_dataset
from inference.engine import sample
from inference.sequence import Request
from model import Transformer
from ops import distributed
from packing import Row, Tokens, in_batches

PAIR_COUNT = 24
PROMPT_COUNT = 4
PAIRS_PER_BATCH = 4


def compute_hf_logits(hf_model: Any, sequence: Tokens) -> Tensor:
    """[targets, vocab_size], at the positions that predict the sequence's targets."""
    ids = torch.tensor(sequence.ids, dtype=torch.long, device=hf_model.device)
    return hf_model(ids[None]).logits[0, np.flatnonzero(sequence.is_target) - 1].float()


def compute_hf_logps(hf_model: Any, rows: list[Row]) -> Tensor:
    """[completions], each the sum over its targets."""
    sums = []
    for row in rows:
        for sequence in row.answers:
            labels = sequence.ids[sequence.is_target]
            logps = compute_hf_logits(hf_model, sequence).log_softmax(-1)
            sums.append(logps[range(len(labels)), labels].sum())
    return torch.stack(sums)


def compare_logits(model: Transformer, hf_model: Any, row: Row) -> None:
    actual = Batch([row], model.device).run(model, lambda hidden, weight: hidden @ weight.T)
    expected = torch.cat([compute_hf_logits(hf_model, sequence) for sequence in row.answers])
    print(f"fp32 logits, max difference: {(actual - expected).abs().max():.1e}")


def compare_greedy_completions(
    cfg: Sampling, model: Transformer, hf_model: Any, rows: list[Row], stop_ids: list[int]
) -> None:
    prompts = [row.answers[0].ids[: row.answers[0].is_target.argmax()] for row in rows]
    completions = sample(cfg, model, [Request(prompt, ()) for prompt in prompts], stop_ids)
    match_count = 0
    for prompt, actual in zip(prompts, completions, strict=True):
        ids = torch.tensor(prompt, dtype=torch.long, device=model.device)[None]
        output = hf_model.generate(
            ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=cfg.max_new_tokens
        )
        if output[0, len(prompt) :].tolist() == actual.tolist():
            match_count += 1
    print(f"identical fp32 greedy completions: {match_count} of {len(rows)}")


def compare_bfloat16_errors(model: Transformer, hf_model: Any, rows: list[Row]) -> None:
    expected = compute_hf_logps(hf_model, rows)
    with torch.autocast(model.device.type, torch.bfloat16):
        autocast_error = (compute_hf_logps(hf_model, rows) - expected).abs().mean()
    actual = torch.cat([answer_logps(model, Batch(part, model.device)) for part in in_batches(rows, PAIRS_PER_BATCH)])
    error = (actual - expected).abs().mean()
    print(f"bf16, mean error of a completion's log-prob: nanoalign {error:.3f}, autocast {autocast_error:.3f}")


@torch.no_grad()
def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    cfg = load_config(Sampling, [f"--data={sys.argv[1]}", "--max_new_tokens=32", "--temperature=0", *sys.argv[2:]])
    distributed.init_distributed()
    chat = load_chat(cfg)
    rows = prepare_dataset(cfg.data, cfg, chat, "pairs").take(range(PAIR_COUNT))
    float32_cfg, float32_model = load_frozen_model(cfg.replace(dtype="float32"))
    _, bfloat16_model = load_frozen_model(cfg.replace(dtype="bfloat16"))
    hf_model = AutoModelForCausalLM.from_pretrained(cfg.model, dtype=torch.float32).to(float32_model.device)
    compare_logits(float32_model, hf_model, rows[0])
    compare_greedy_completions(float32_cfg, float32_model, hf_model, rows[:PROMPT_COUNT], chat.stop_ids)
    compare_bfloat16_errors(bfloat16_model, hf_model, rows)


if __name__ == "__main__":
    main()
