"""Config files, flags, --help and the generated tables of docs/settings.md."""

import re
import runpy

import pytest
from helpers import ROOT
from torch.distributed.run import get_args_parser

import configurator
import train_dpo
import train_grpo
import train_online_dpo
import train_sft
from configurator import iter_script_settings, load_config
from docs import update_settings
from errors import UserError


def write_config(directory, text, name="config.py"):
    path = directory / name
    path.write_text(text)
    return str(path)


def get_help_text(schema, capsys, *args):
    with pytest.raises(SystemExit):
        load_config(schema, [*args, "--help"])
    return capsys.readouterr().out


def test_later_sources_override_earlier_ones(tmp_path):
    first_text = (
        "import os\n_x = 3\nbeta = 0.2\nseed = _x\nepochs = 2\ndpo = {'beta': 0.3, 'epochs': 5}\nsft = {'seed': 9}"
    )
    first = write_config(tmp_path, first_text, "first.py")
    second = write_config(tmp_path, "epochs = 7", "second.py")
    flags = ["--model=123", "--shuffle=false", "--lora_targets=a,b", "--lora_rank=2"]

    cfg = load_config(train_dpo.Settings, ["--lr=1", first, second, *flags])

    expected = dict(beta=0.3, seed=3, epochs=7, lr=1, model="123", shuffle=False, lora_targets=["a", "b"])
    assert {name: getattr(cfg, name) for name in expected} == expected


@pytest.mark.parametrize(
    "config_text, flag, expected_message",
    [
        ("bacth_size = 3", "--seed=1", "Did you mean batch_size"),
        ("sft = {'epoch': 3}", "--seed=1", "section sft.*Did you mean epochs"),
        ("lr = '1e-5'", "--seed=1", "lr"),
        ("epsilon = 'wide'", "--seed=1", "epsilon: .*number"),
        ("def rewrad(p, c, r): pass", "--seed=1", "Did you mean reward"),
        ("", "--epochs=1.5", "epochs"),
        ("", "--loss=dpo", "sigmoid"),
        ("", "--lr=-1", "greater than or equal to 0"),
        ("", "--learning_rate=1", "Here that is lr"),
        ("reward = 'x'", "--max_new_tokens=2048", "max_new_tokens=2048.*max_len=2048"),
        ("judge_model = 'm'", "--judge=http://me:secret@localhost/v1", "OPENAI_API_KEY"),
    ],
)
def test_invalid_setting_is_named(tmp_path, config_text, flag, expected_message):
    with pytest.raises(UserError, match=expected_message):
        load_config(train_online_dpo.Settings, [write_config(tmp_path, config_text), flag])


def test_flag_without_effect_is_rejected():
    with pytest.raises(UserError, match="--beta is another script's"):
        load_config(train_sft.Settings, ["--beta=0.1"])
    for flags in (["--lora_alpha=8"], ["--loss=simpo", "--ref_model=x"]):
        with pytest.raises(UserError, match="would be ignored"):
            load_config(train_dpo.Settings, flags)


def test_lora_raises_default_learning_rate():
    assert load_config(train_dpo.Settings, []).lr == pytest.approx(1e-6)
    assert load_config(train_dpo.Settings, ["--lora_rank=2"]).lr == pytest.approx(1e-5)


def test_config_file_declares_setting():
    assert load_config(train_dpo.Settings, ["examples/dpop.py", "--dpop_weight=2"]).dpop_weight == 2
    assert load_config(train_sft.Settings, ["examples/dpop.py"]).lr == 2e-5


def test_torchrun_forwards_every_setting():
    names = set()
    for schema in iter_script_settings():
        names.update(schema.names())
    flags = [f"--{name}=1" for name in sorted(names)]
    parsed = get_args_parser().parse_args(["--nproc_per_node=2", "train_dpo.py", *flags])
    assert parsed.training_script_args == flags


@pytest.mark.parametrize("path", sorted((ROOT / "config").glob("*.py")), ids=lambda path: path.name)
def test_shipped_config_loads(path):
    variables = runpy.run_path(str(path))
    schemas = [schema for schema in iter_script_settings() if schema.section in variables]
    for schema in schemas or [train_online_dpo.Settings]:
        args = [str(path)]
        if "top_p" in schema.names():
            args.append("--temperature=1")
        assert load_config(schema, args).data


@pytest.mark.parametrize(
    "edit",
    [
        lambda source: source.replace("def main(", "def main(("),
        lambda source: "import module_that_does_not_exist\n" + source,
        lambda source: "raise SystemExit\n" + source,
        lambda source: source.partition("\ndef main(")[0],
    ],
    ids=["syntax error", "import error", "exit", "truncated"],
)
def test_broken_script_does_not_stop_other_scripts(tmp_path, monkeypatch, edit):
    (tmp_path / "train_grpo.py").write_text(edit((ROOT / "train_grpo.py").read_text()))
    monkeypatch.setattr(configurator, "ROOT", tmp_path)
    assert list(iter_script_settings()) == []

    config = write_config(tmp_path, "epsilon = 0.1\ngrpo = {'lr': 1.0}\nsft = {'seed': 4}")
    assert load_config(train_sft.Settings, [config]).seed == 4
    with pytest.raises(UserError, match="Did you mean batch_size"):
        load_config(train_sft.Settings, [write_config(tmp_path, "bacth_size = 3")])


def test_help_lists_own_settings_first(capsys):
    sft_help = get_help_text(train_sft.Settings, capsys)
    assert "--lr=2e-05" in sft_help
    assert "beta" not in sft_help

    grpo_help = get_help_text(train_grpo.Settings, capsys, "examples/dpop.py")
    script_group, _, shared_groups = grpo_help.partition("This script:\n")[2].partition("\n\n")
    assert "--epsilon=" in script_group
    assert "--dpop_weight=" in script_group
    assert re.search(r"^LoRA:\n  --lora_rank=0 ", shared_groups, re.MULTILINE)


def test_settings_page_equals_help(capsys):
    page = update_settings.PAGE_PATH.read_text()
    assert page == update_settings.render_page(), "run `python -m docs.update_settings`"

    help_rows = set()
    for schema in update_settings.load_schemas().values():
        rows = re.findall(r"^  --(\w+)=(.*?)  +(.*)$", get_help_text(schema, capsys), re.MULTILINE)
        assert sorted(name for name, _, _ in rows) == sorted(schema.names())
        help_rows.update(rows)
    page_rows = re.findall(r"^\| `(\w+)` \| `(.*?)` \| (.*) \|$", page.replace("\\|", "|"), re.MULTILINE)
    assert len(help_rows) > 60
    assert set(page_rows) == help_rows
