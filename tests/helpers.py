"""Tiny models, data, references and assertions that several test modules share. Nothing here uses the network."""

import copy
import json
import os
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
import trl
from ranks import TIMEOUT_SECONDS, run_forked_ranks
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, AutoTokenizer

import train_dpo
import train_grpo
import train_online_dpo
import train_reward
import train_sft
from batch import Batch, answer_logps
from examples import train_distill, train_kto, train_rloo
from formats.messages import make_message
from formats.template import CHATML
from ops.hardware import get_hardware
from packing import Row, Tokens
from pretrained.weights import PretrainedWeights
from run import Run
from run.memory_plan import resolve_auto_settings
from shard import build_model

ROOT = Path(__file__).parents[1]
WORDS = "the cat sat on a mat no yes blue sky why is it so red green tree one two three ok".split()
PROMPT = [make_message("user", "why")]
REWARD = "def reward(prompts, completions, rows):\n    return [len(text) for text in completions]\n"
IN_ORDER = dict(shuffle=False, epochs=2)  # the settings under which a run takes run_plain_loop's steps
SCRIPTS = {
    "sft": train_sft,
    "dpo": train_dpo,
    "online_dpo": train_online_dpo,
    "reward": train_reward,
    "grpo": train_grpo,
    "distill": train_distill,
    "kto": train_kto,
    "rloo": train_rloo,
}
Config = train_online_dpo.Settings  # it has nearly every setting
TRL_ARGUMENTS = dict(use_cpu=True, bf16=False, save_strategy="no", report_to="none", logging_steps=1)
# make_model's settings for "Qwen3_5Text". The attention layer is between two others, and no two sizes are equal.
QWEN3_5 = dict(
    num_hidden_layers=3,
    layer_types=["linear_attention", "full_attention", "linear_attention"],
    head_dim=16,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=8,
    linear_value_head_dim=16,
)

# These depend on the machine, the world size or the KV cache's size.
IRREPRODUCIBLE_METRIC_PREFIXES = ("time", "tokens_per", "peak", "sampling/")


# Models and data


def read_trl_template(name):
    return (Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text()


def make_tokenizer(controls=("<|endoftext|>", "<|im_start|>", "<|im_end|>"), **settings):
    """A byte-level BPE with a ChatML template. `controls` are its special tokens, and the last is EOS."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=340,
        special_tokens=list(controls),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([" ".join(WORDS)] * 3, trainer)
    defaults = {"eos_token": controls[-1], "pad_token": controls[-1], "chat_template": CHATML}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **defaults | settings)


def make_model(directory, family="Llama", tokenizer=None, seed=0, **settings):
    """Save a random transformers model and its tokenizer. `settings` go to the family's config class."""
    tokenizer = tokenizer or make_tokenizer()
    defaults = {
        "vocab_size": 350,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "initializer_range": 0.2,
        "bos_token_id": None,
        "pad_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
    }
    config_class = getattr(transformers, f"{family}Config")
    config = config_class(**defaults | copy.deepcopy(settings))  # transformers modifies nested settings in place
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norms start at 1 and biases at 0, which would hide one that is never loaded
                parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


def make_hybrid_model(directory, decay_rate=0.05, **settings):
    """A Qwen3.5. At the default decay rate a state lasts for tens of tokens, and at 30 for hardly one."""
    make_model(directory, "Qwen3_5Text", **QWEN3_5 | settings)
    tensors = load_file(directory / "model.safetensors")
    for key, tensor in tensors.items():
        if key.endswith("A_log"):
            tensor.copy_((decay_rate * torch.linspace(0.1, 1, len(tensor))).log())
    save_file(tensors, directory / "model.safetensors", {"format": "pt"})
    return directory


def load_model(directory, new_token=None, **settings):
    """The resolved settings and nanoalign's model, in fp32 unless `settings` say otherwise."""
    weights = PretrainedWeights(str(directory))
    cfg = resolve_auto_settings(
        Config(**{"model": str(directory), "dtype": "float32"} | settings), weights.arch, get_hardware()
    )
    return cfg, build_model(cfg, weights, new_token)


def make_pairs(row_count, seed=0):
    """Preference pairs of random words. Every third prompt starts with the same two earlier turns."""
    rng = random.Random(seed)

    def make_random_message(role, max_words):
        return {"role": role, "content": " ".join(rng.choices(WORDS, k=rng.randint(2, max_words)))}

    history = [make_random_message("user", 5), make_random_message("assistant", 5)]
    rows = []
    for index in range(row_count):
        prompt = [make_random_message("user", 20)]
        if index % 3 == 0:
            prompt = history + prompt
        chosen = [make_random_message("assistant", 30)]
        rejected = [make_random_message("assistant", 30)]
        rows.append({"prompt": prompt, "chosen": chosen, "rejected": rejected})
    return rows


def make_random_sequences(seed, n=6, longest=90):
    """`n` sequences with random loss masks. Each is a random prefix of an earlier one, and under `longest` new ids."""
    rng = np.random.default_rng(seed)
    sequences = []
    for _ in range(n):
        parent_ids = np.arange(0)
        if sequences:
            parent_ids = sequences[rng.integers(len(sequences))].ids
        prefix = parent_ids[: rng.integers(len(parent_ids) + 1)]
        ids = np.concatenate([prefix, rng.integers(3, 340, rng.integers(2, longest))])
        loss_mask = rng.random(len(ids)) < 0.5
        loss_mask[0] = False
        loss_mask[-1] = True
        sequences.append(Tokens(ids.astype(np.int32), loss_mask))
    return sequences


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


# Running the scripts


def run_torchrun(world_size, *args):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += [f"--nproc_per_node={world_size}", *map(str, args)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)


class Trainer:
    """Runs training scripts with a test's default settings. Each run gets a new output directory."""

    def __init__(self, directory, model, data):
        self.directory = directory
        self.run_count = 0
        self.defaults = {
            "model": model,
            "data": data,
            "cache_dir": directory / "cache",
            "dtype": "float32",
            "batch_size": 4,
            "lr": 1e-3,
            "lr_schedule": "constant",
        }

    def args(self, config="", **settings):
        """A run's output directory and its arguments. `config` is the text of a config file."""
        self.run_count += 1
        settings = self.defaults | {"out_dir": self.directory / f"out{self.run_count}"} | settings
        config_path = self.directory / f"config{self.run_count}.py"
        config_path.write_text(f"{config}\nmax_new_tokens = 8\n")
        flags = [f"--{name}={value}" for name, value in settings.items()]
        return settings["out_dir"], [str(config_path), *flags]

    def __call__(self, script, config="", **settings):
        output_directory, args = self.args(config, **settings)
        SCRIPTS[script].main(args)
        return output_directory

    def on_ranks(self, world_size, jobs):
        """Run each (script, settings) of `jobs` in one process group. Returns their output directories."""
        output_directories = []
        commands = []
        for script, settings in jobs:
            output_directory, args = self.args(**settings)
            output_directories.append(output_directory)
            commands.append((SCRIPTS[script].__name__, args))
        if torch.cuda.is_available():  # CUDA is not safe to use in a forked process
            result = run_torchrun(world_size, "tests/ranks.py", json.dumps(commands))
            assert result.returncode == 0, result.stderr[-3000:]
        else:
            log_path = self.directory / f"ranks{self.run_count}.log"
            assert run_forked_ranks(world_size, commands, log_path), log_path.read_text()[-4000:]
        return output_directories


def interrupt_run(monkeypatch, step, launch, number=signal.SIGTERM):
    """Call `launch`, send this process signal `number` during `step`, and expect the run to exit with that signal."""
    end_step = Run.end_step

    def signal_then_end_step(run, *args, **kwargs):
        if run.step + 1 == step:
            os.kill(os.getpid(), number)
        end_step(run, *args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match=str(128 + number)):
        patch.setattr(Run, "end_step", signal_then_end_step)
        launch()


def copy_interrupted_run(output_directory, destination):
    """A copy of a finished run without final/ or any checkpoint of steps 3 to 9."""
    return shutil.copytree(output_directory, destination, ignore=shutil.ignore_patterns("final", "step_00000[3-9]"))


# Reading and comparing runs


def read_metrics(output_directory):
    return [json.loads(line) for line in (output_directory / "metrics.jsonl").read_text().splitlines()]


def is_reproducible_metric(name):
    return not name.startswith(IRREPRODUCIBLE_METRIC_PREFIXES)


def assert_same_run(actual_directory, expected_directory, tolerance=0.0):
    """Two runs have the same metrics within `tolerance`, and the same final weights within 10 times that."""
    actual_weights = load_file(actual_directory / "final/model.safetensors")
    expected_weights = load_file(expected_directory / "final/model.safetensors")
    torch.testing.assert_close(actual_weights, expected_weights, rtol=0, atol=tolerance * 10)
    for actual, expected in zip(read_metrics(actual_directory), read_metrics(expected_directory), strict=True):
        for name in filter(is_reproducible_metric, expected):
            assert actual[name] == pytest.approx(expected[name], rel=tolerance, abs=tolerance), name


def load_flat_weights(directory, dtype=torch.float32):
    """All of a model's weights as one float64 vector, after rounding to `dtype`."""
    tensors = load_file(directory / "model.safetensors")
    return torch.cat([tensors[name].to(dtype).double().flatten() for name in sorted(tensors)])


def measure_retained_update(start_directory, float32_directory, served_directory):
    """The projection of the served bf16 weights' update on the fp32 run's update: 1 if rounding lost nothing."""
    start = load_flat_weights(start_directory)
    expected_update = load_flat_weights(float32_directory) - start
    actual_update = load_flat_weights(served_directory, torch.bfloat16) - start
    return (actual_update @ expected_update / (expected_update @ expected_update)).item()


# Log-probs, and independent references for them


def compute_logps(model, sequences):
    """[sequences] from nanoalign's model, to compare with compute_hf_logps."""
    return answer_logps(model, Batch([Row(0, sequences)], model.device))


def compute_hf_logps(model, sequences):
    """[sequences]: the sum of each sequence's target log-probs, run alone through a transformers model."""
    sums = []
    for ids, loss_mask in sequences:
        input_ids = torch.tensor(ids, dtype=torch.long)
        logits = model(input_ids=input_ids[None]).logits[0, :-1].float()
        logps = logits.log_softmax(-1).gather(1, input_ids[1:, None])[:, 0]
        sums.append(logps[torch.tensor(loss_mask[1:])].sum())
    return torch.stack(sums)


def compute_dense_attention(tree, sliding_window, q, k, v):
    """Attention over a prefix tree with an explicit mask. q, k, v and the result are [tokens, heads, head_dim]."""
    mask = torch.eye(len(q), dtype=torch.bool)
    for path in tree.paths:
        for depth, index in enumerate(path):
            first_depth = max(depth + 1 - sliding_window, 0) if sliding_window else 0
            mask[index, path[first_depth : depth + 1]] = True
    heads_first = [tensor.transpose(0, 1) for tensor in (q, k, v)]
    return F.scaled_dot_product_attention(*heads_first, mask.to(q.device), enable_gqa=True).transpose(0, 1)


def encode_with_transformers(tokenizer, messages, trains_every_turn):
    """The ids of a ChatML conversation, and a loss mask over the last assistant turn or over all of them."""

    def encode(prefix, **options):
        return tokenizer.apply_chat_template(prefix, return_dict=False, **options)

    ids = encode(messages)
    loss_mask = np.zeros(len(ids), bool)
    for index, message in enumerate(messages):
        if message["role"] == "assistant" and (trains_every_turn or index == len(messages) - 1):
            start = len(encode(messages[:index], add_generation_prompt=True))
            end = len(encode(messages[: index + 1])) - 1  # the newline after the end of a turn is no target
            loss_mask[start:end] = True
    return ids, loss_mask


def run_plain_loop(model_directory, script, sft_weight=0.0):
    """SFT or DPO with transformers, on the nine pairs in steps of 4, 4 and 1, for two epochs.

    Returns each step's (loss, grad_norm), and the trained model.
    """
    model = AutoModelForCausalLM.from_pretrained(model_directory).eval()
    tokenizer = AutoTokenizer.from_pretrained(model_directory)
    reference = copy.deepcopy(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0)
    step_metrics = []

    def encode_rows(rows, column):
        return [encode_with_transformers(tokenizer, row["prompt"] + row[column], script == "sft") for row in rows]

    for start in (0, 4, 8) * 2:
        rows = make_pairs(9)[start : start + 4]
        chosen = encode_rows(rows, "chosen")
        rejected = encode_rows(rows, "rejected")
        chosen_logps = compute_hf_logps(model, chosen)
        loss = -chosen_logps.sum() / sum(loss_mask.sum() for _, loss_mask in chosen)
        if script == "dpo":
            with torch.no_grad():
                reference_margin = compute_hf_logps(reference, chosen) - compute_hf_logps(reference, rejected)
            margin = chosen_logps - compute_hf_logps(model, rejected) - reference_margin
            loss = -F.logsigmoid(0.1 * margin).mean() + sft_weight * loss
        loss.backward()
        grad_norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        step_metrics.append((loss.item(), grad_norm.item()))
        optimizer.step()
        optimizer.zero_grad()
    return step_metrics, model


def assert_matches_plain_loop(output_directory, expected):
    """`expected` is what run_plain_loop returned."""
    expected_metrics, expected_model = expected
    actual_metrics = [(line["loss"], line["grad_norm"]) for line in read_metrics(output_directory)]
    np.testing.assert_allclose(actual_metrics, expected_metrics, rtol=1e-4, atol=1e-5)
    expected_weights = expected_model.state_dict()
    for name, weight in load_file(output_directory / "final/model.safetensors").items():
        assert (weight - expected_weights[name]).abs().mean() < 1e-6, name


def to_trl_rollout(groups):
    """What a GRPOTrainer's `rollout_func` returns in order to train on these groups' samples."""
    sequences = [sequence for group in groups for sequence in group.answers]
    return {
        "prompt_ids": [ids[~loss_mask].tolist() for ids, loss_mask in sequences],
        "completion_ids": [ids[loss_mask].tolist() for ids, loss_mask in sequences],
        "logprobs": None,
    }
