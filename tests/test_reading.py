"""In every file format, a row's content is either trained on, with transformers' token ids, or rejected."""

import gzip
import json
import random
import re
import tracemalloc
from pathlib import Path

import datasets
import pandas
import pytest
import trl
from data_helpers import (
    CHATML_SPECIAL_TOKENS,
    END,
    LLAMA_SPECIAL_TOKENS,
    TOOL,
    TOOL_CALL,
    TOOL_RESPONSE,
    DataReader,
    make_assistant_message,
    make_dialogue,
    make_tool_row,
)
from helpers import Config, make_model, make_pairs, make_tokenizer, read_trl_template, write_jsonl
from tokenizers import AddedToken, Tokenizer, models, normalizers
from transformers import AutoTokenizer

import data
import train_sft
from errors import UserError
from formats import readers, text_files
from formats.messages import make_message
from formats.template import CHATML
from launch import launch

REASONING_COMPLETION = "<think>\nNine and nine.\n</think>\n\n18"
TRL_TEMPLATE_PATHS = (Path(trl.__file__).parent / "chat_templates").glob("*.jinja")
TRL_TEMPLATE_NAMES = sorted(path.stem for path in TRL_TEMPLATE_PATHS if "training" not in path.stem)
SPECIAL_TOKEN = re.compile(r"<\|[\w:]+\|?>|<\w+\|>|<｜[^｜]+｜>|</?(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]")
SUPPORTED_TEMPLATE_NAME = re.compile(
    "(llama3|qwen2|qwen3|mistral|phi|smollm2|gemma.?|gemma3|olmo3|deepseek_r1)(_.*|[34].*)?"
)
DIALOGUE_SHAPES = [  # turn_count, has_system, has_tools
    (2, False, False),
    (6, False, False),
    (2, True, False),
    (4, True, False),
    (2, False, True),
    (4, True, True),
]


@pytest.fixture
def read(tmp_path):
    return DataReader(tmp_path)


def test_reasoning_is_trained_even_if_the_template_drops_it(read):
    eos = "<｜end▁of▁sentence｜>"
    read.set_tokenizer(("<s>", "<｜User｜>", "<｜Assistant｜>", eos), read_trl_template("deepseek_r1_distill"))
    prompt = read.render_reference(make_dialogue("U"), add_generation_prompt=True)
    targets = REASONING_COMPLETION.removeprefix("<think>\n") + eos
    inline = make_dialogue("U", REASONING_COMPLETION)
    separate = [make_message("user", "U"), make_assistant_message("18", reasoning_content="Nine and nine.")]
    assert read([{"messages": inline}, {"messages": separate}]) == [(prompt + targets, targets)] * 2

    dialogue = make_dialogue("U", REASONING_COMPLETION, "V", REASONING_COMPLETION)
    assert read.get_targets([{"messages": dialogue}]) == [f"\n\n18{eos}{targets}"]
    assert "drops the reasoning of earlier turns in 1" in read.data.summary()


def test_text_that_a_template_would_drop_is_trained_or_rejected(read):
    tool_row = make_tool_row(call_text="Let me see.")
    read.set_tokenizer(("<s>", "</s>"), read_trl_template("mistral_v3"))
    (targets,) = read.get_targets([tool_row])
    assert "Let me see." in targets

    read.set_tokenizer(LLAMA_SPECIAL_TOKENS, read_trl_template("llama3_1"))
    with pytest.raises(UserError, match="line 1: .*would drop.*Let me see"):
        read([tool_row])
    dialogue = [make_message("user", "U"), make_assistant_message("B", reasoning="Because.")]
    with pytest.raises(UserError, match="would drop.*Because"):
        read([{"messages": dialogue}])


def test_message_keys_set_the_loss_mask_or_are_rejected(read):
    def make_row(**keys):
        dialogue = make_dialogue("U", "WRONG", "V", "B")
        dialogue[1].update(keys)
        return {"messages": dialogue}

    masked_rows = [make_row(loss=False), make_row(train=False), make_row(masked=True), make_row(weight=0.0)]
    assert set(read.get_targets(masked_rows)) == {f"B{END}"}
    assert read([make_row(id=3, refusal=None, loss=True)]) == read([make_row()])
    with pytest.raises(UserError, match="loss_mask"):
        read([make_row(loss_mask=0)])
    with pytest.raises(UserError, match="loss must be"):
        read([make_row(loss="no")])


def test_unknown_text_column_is_rejected(read):
    with pytest.raises(UserError, match="column role would be ignored"):
        read([{"message_id": "1", "text": "Name a bird.", "role": "prompter", "lang": "en"}])
    pair = {"chosen": "The wren", "rejected": "The owl"}
    with pytest.raises(UserError, match="column query would be ignored"):
        read([pair | {"query": "Which?"}], "pairs")
    with pytest.raises(UserError, match="line 2: some rows"):
        read([pair | {"prompt": "Which?"}, pair | {"prompt": None}], "pairs")
    assert read([{"text": "a b", "id": "1", "url": "u", "words": 2}]) == read([{"text": "a b"}])


def test_max_len_that_drops_most_rows_is_rejected(train):
    with pytest.raises(UserError, match="most rows would be dropped.*too long.*pairs.jsonl, line"):
        train("dpo", max_len=32)


def test_columns_that_repeat_the_dialogue_must_agree(read):
    chosen = make_dialogue("Q", "A", "R", "GOOD")
    rejected = make_dialogue("Q", "A", "R", "BAD")
    pair = {"chosen": chosen, "rejected": rejected}
    rendered_prompt = "<|user|>\nQ</s>\n<|assistant|>\nA</s>\n<|user|>\nR</s>\n"
    consistent_rows = [
        pair | {"prompt": rendered_prompt},
        pair | {"prompt": "Q", "messages": rejected},
        pair | {"messages": chosen},
        {"messages": chosen, "chosen": "GOOD", "rejected": "BAD"},
    ]
    assert read(consistent_rows, "pairs") == read([pair], "pairs") * 4

    conversations = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]
    sft_row = {"instruction": "Q", "response": "A", "conversations": conversations}
    assert read([sft_row]) == read([{"messages": make_dialogue("Q", "A")}])

    conflicting_rows = [
        sft_row | {"instruction": "other"},
        sft_row | {"response": "other"},
        pair | {"prompt": rendered_prompt.replace("R", "other")},
        pair | {"messages": make_dialogue("Q", "A", "other", "BAD")},
        {"messages": chosen, "prompt": "other"},
        {"prompt": "Q", "chosen": make_dialogue("Q", "A"), "rejected": "B"},
        {"prompt": "Q", "chosen": make_dialogue("Q", "A"), "rejected": make_dialogue("other", "B")},
        {"text": "a b", "system": "S"},
    ]
    for row in conflicting_rows:
        with pytest.raises(UserError, match="line 1"):
            read([row])


def test_serialized_messages_are_parsed(read, tmp_path):
    rows = make_pairs(3)
    expected = read(rows, "pairs")
    serialized_rows = []
    for row in rows:
        serialized_rows.append({column: json.dumps(value) for column, value in row.items()})
    assert read(serialized_rows, "pairs") == expected
    datasets.Dataset.from_list(rows).to_csv(tmp_path / "datasets.csv")
    assert read(tmp_path / "datasets.csv", "pairs") == expected
    pandas.DataFrame(rows).to_csv(tmp_path / "pandas.csv")
    assert read(tmp_path / "pandas.csv", "pairs") == expected

    for text in ('{"role": "user"}', '[{"value": 3}]', "{'from': 'human', oops"):
        assert read.get_targets([{"prompt": "U", "completion": text}]) == [text + END]
    truncated_json = json.dumps(make_dialogue("U"))[:-3]
    with pytest.raises(UserError, match="starts like a list of messages"):
        read([{"prompt": truncated_json, "completion": "B"}])


def test_markup_is_not_added_twice(read):
    expected = read([{"prompt": make_dialogue("H", "I", "Q"), "chosen": "A", "rejected": "B"}], "pairs")
    hh_prompt = "\n\nHuman: H\n\nAssistant: I\n\nHuman: Q\n\nAssistant:"
    rows = [
        {"prompt": hh_prompt, "chosen": " A", "rejected": " B"},
        {"prompt": hh_prompt, "chosen": f"{hh_prompt} A", "rejected": f"{hh_prompt} B"},
        {"prompt": make_dialogue("H", f"I{END}", "Q"), "chosen": f"A{END}\n", "rejected": f"B{END}"},
    ]
    assert read(rows, "pairs") == expected * 3
    chosen_text, _ = read(rows[:1], "pairs", chat_template="none")[0]
    assert chosen_text == f"{hh_prompt} A{END}"

    rendered_prompt = read.render_reference(make_dialogue("U"), add_generation_prompt=True)
    with pytest.raises(UserError, match="already rendered"):
        read([{"system": "S", "question": rendered_prompt, "answer": "B"}])


@pytest.mark.parametrize(
    "pattern", ["{}.jsonl", "data/{}-00000-of-00001.jsonl", "{}/part0.jsonl", "my_{}set.jsonl", "{}Data.jsonl"]
)
def test_directory_splits_are_selected_by_file_name(read, tmp_path, pattern):
    directory = tmp_path / "test_set"
    for split in ("train", "valid", "test"):
        path = directory / pattern.format(split)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_jsonl(path, [{"prompt": "U", "completion": split}])
    for source in (str(directory), f"{directory}/**/*.jsonl"):
        assert read.get_targets(source, eval_data=source) == [f"train{END}"]
        assert read.held_out[0].record["row"]["completion"] == "valid"
    first_line = data.describe_datasets(read.cfg, read.data, read.held_out).splitlines()[0]
    assert re.search(f"{pattern.format('train')} .skipped.*{pattern.format('test')}", first_line)


def test_table_quotes_and_headers_are_detected(tmp_path):
    def parse_table(file_name, text):
        path = tmp_path / file_name
        path.write_text(text)
        return [list(row.values()) for _, row in readers.read_table(path)]

    unquoted_rows = [["Begin.", '"As I said'], ["Bird?", "Wren."], ["Size?", 'It is 9"']]
    unquoted_lines = "".join("\t".join(row) + "\n" for row in unquoted_rows)
    assert parse_table("a.tsv", "prompt\tcompletion\n" + unquoted_lines) == unquoted_rows

    quoted_line = 'Code?\t"if x:\n\treturn ""y"""\n'
    assert parse_table("b.tsv", "prompt\tcompletion\n" + quoted_line) == [["Code?", 'if x:\n\treturn "y"']]

    cell_with_header = "Columns:\nquestion,context,answer\nthen rows"
    for header in ("prompt,completion", "a,b"):
        actual = parse_table("c.csv", f'{header}\n"{cell_with_header}",ok\nU,B\n')
        assert actual == [[cell_with_header, "ok"], ["U", "B"]]


def test_pandas_and_datasets_files_are_read(read, tmp_path):
    rows = [{"instruction": f"Q{index}", "input": "C" * index, "output": "A"} for index in range(3)]
    expected = read(rows)
    splits = datasets.DatasetDict(train=datasets.Dataset.from_list(rows), test=datasets.Dataset.from_list(rows[:1]))
    splits.save_to_disk(tmp_path / "saved")
    (tmp_path / "wrapped.json").write_text(json.dumps({"version": 1, "data": rows}, indent=2))
    (tmp_path / "objects.json").write_text("\n".join(json.dumps(row, indent=2) for row in rows))
    frame = pandas.DataFrame(rows)
    frame.to_json(tmp_path / "columns.json")
    frame.to_json(tmp_path / "split.json", orient="split")
    nan_row = rows[0] | {"input": float("nan")}
    write_jsonl(tmp_path / "nan.jsonl", [nan_row, *rows[1:]])

    for name in ("saved", "wrapped.json", "objects.json", "columns.json", "split.json", "nan.jsonl"):
        assert read(tmp_path / name) == expected, name
    assert read(f"{tmp_path}/nan.jsonl,{tmp_path}/split.json") == expected * 2


@pytest.mark.parametrize("seed", range(5))
def test_large_json_array_is_streamed(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(text_files, "MAX_ROW_SIZE", 200)
    rng = random.Random(seed)
    rows = []
    for index in range(60):
        prompt = "".join(rng.choices('a]},"\\', k=rng.randrange(60)))
        rows.append({"prompt": prompt, "n": [index]})
    text = json.dumps(rows, indent=seed or None)
    path = tmp_path / "a.json"
    path.write_text(text)
    assert [row for _, row in readers.read_json_rows(path)] == rows

    truncated_text = text[: rng.randrange(2, len(text))]
    for invalid_text in (truncated_text, text[:-1], text + "x", text[:-1] + ",]"):
        path.write_text(invalid_text)
        with pytest.raises(UserError, match="not valid JSON"):
            list(readers.read_json_rows(path))


@pytest.mark.parametrize(
    "file_name, prefix, repeated_text",
    [("a.csv", "prompt\n", "a"), ("a.csv", 'prompt\n"', '\n","'), ("a.txt", "", "a"), ("a.json", '[{"prompt": "', "a")],
)
def test_oversized_row_is_rejected_in_bounded_memory(read, tmp_path, monkeypatch, file_name, prefix, repeated_text):
    monkeypatch.setattr(text_files, "MAX_ROW_SIZE", 10**5)
    text = prefix + repeated_text * 10**7
    path = tmp_path / f"{file_name}.gz"
    path.write_bytes(gzip.compress(text.encode(), compresslevel=1))
    tracemalloc.start()
    with pytest.raises(UserError, match="longer than"):
        read(path, "prompts")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 4e6


def test_truncated_cache_is_rebuilt(read, tmp_path):
    rows = make_pairs(6)
    expected = read(rows)
    for file_name in ("prompt_keys", "ids", "metadata"):
        (path,) = tmp_path.glob(f"cache/data/*/{file_name}")
        path.write_bytes(path.read_bytes()[:24])
        assert read(rows) == expected


def test_plan_stops_at_max_steps():
    cfg = Config(epochs=10**9, max_steps=1)
    assert len(cfg.plan(10**5)) == 1


def test_every_stage_holds_out_the_same_prompts(read):
    rows = [{"prompt": f"p{index}", "chosen": "a", "rejected": "b"} for index in range(200)]
    for row in rows[::50]:
        row["rejected"] = row["chosen"]  # dropped from the pairs only
    held_out_prompts = {}
    for kind in ("dialogues", "pairs", "prompts"):
        read(rows, kind, eval_fraction=0.1, split_seed=0)
        held_out_prompts[kind] = {row.record["row"]["prompt"] for row in read.held_out.take()}
    assert held_out_prompts["pairs"] <= held_out_prompts["dialogues"]
    assert held_out_prompts["dialogues"] == held_out_prompts["prompts"]
    assert len(held_out_prompts["prompts"]) == 20


def test_preview_prints_prompts_without_a_reward(tiny, tmp_path, monkeypatch, capsys):
    (tmp_path / "prompts.txt").write_text("why is it\n")
    flags = [f"--model={tiny}", f"--data={tmp_path}/prompts.txt", f"--cache_dir={tmp_path}"]
    monkeypatch.setattr(data, "get_cli_args", lambda: flags)
    data.main()
    assert "why is it" in capsys.readouterr().out


def make_random_text(rng):
    return " ".join(rng.choices(["ok", "B", "é 猫", "a\nb", "{x}", "1."], k=rng.randint(1, 4)))


def make_random_dialogue(rng, turn_count, has_system, has_tools):
    dialogue = []
    if has_system:
        dialogue.append(make_message("system", make_random_text(rng)))
    texts = [make_random_text(rng) for _ in range(turn_count)]
    dialogue += make_dialogue(*texts)
    if has_tools:
        completion = dialogue.pop()
        dialogue += [make_assistant_message("", tool_calls=[TOOL_CALL]), TOOL_RESPONSE, completion]
    return dialogue


def is_rendered_natively(template, has_system, has_tools):
    """Otherwise the system prompt or the tools are written into the turns as text, which transformers does not do."""
    if has_system and not template.renders_system:
        return False
    return not has_tools or (template.renders_tool_calls and template.renders_tool_responses)


@pytest.mark.parametrize("name", TRL_TEMPLATE_NAMES)
def test_ids_equal_transformers_or_the_row_is_rejected(read, name):
    source = read_trl_template(name)
    special_tokens = sorted(set(SPECIAL_TOKEN.findall(source)) - {"<s>", "</s>"})
    read.set_tokenizer(("<s>", *special_tokens, "</s>"), source)
    rng = random.Random(name)
    comparison_count = 0
    template = None  # an unsupported template cannot be loaded, so this waits for the first accepted row
    for turn_count, has_system, has_tools in DIALOGUE_SHAPES:
        dialogue = make_random_dialogue(rng, turn_count, has_system, has_tools)
        tools = [TOOL] if has_tools else None
        for kind, messages in (("dialogues", dialogue), ("prompts", dialogue[:-1])):
            try:
                ((ids, loss_mask),) = read.load([{"messages": messages, "tools": tools}], kind)
            except UserError:
                continue
            if template is None:
                template = read.load_chat().template
            if not is_rendered_natively(template, has_system, has_tools):
                continue
            assert ids.tolist() == read.tokenize_reference(messages, tools, add_generation_prompt=kind == "prompts")
            if kind == "dialogues":
                assert dialogue[-1]["content"] in read.hf_tokenizer.decode(ids[loss_mask])
            comparison_count += 1
    if SUPPORTED_TEMPLATE_NAME.fullmatch(name):
        assert comparison_count >= 4


def test_tokens_declared_only_in_config_are_added(read):
    config_path = read.directory / "tokenizer/tokenizer_config.json"
    config = json.loads(config_path.read_text())
    token_id = len(read.hf_tokenizer)
    config["added_tokens_decoder"] = {str(token_id): {"content": "<think>", "special": False, "normalized": False}}
    config_path.write_text(json.dumps(config))
    read.hf_tokenizer = AutoTokenizer.from_pretrained(config_path.parent)

    dialogue = make_dialogue("U", REASONING_COMPLETION)
    (sequence,) = read.load([{"messages": dialogue}])
    assert token_id in sequence.ids
    assert sequence.ids.tolist() == read.tokenize_reference(dialogue)


@pytest.mark.parametrize("legacy_config", [{}, {"legacy": False}, {"legacy": True}])
def test_llama2_tokenizer_matches_transformers(read, legacy_config):
    special_tokens = ["<unk>", "<s>", "</s>"]
    tokens = [*special_tokens, *"▁ab[]/INST", "▁a"]
    vocab = {token: index for index, token in enumerate(tokens)}
    backend = Tokenizer(models.BPE(vocab, [("▁", "a")]))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.add_special_tokens([AddedToken(token, normalized=False) for token in special_tokens])
    directory = read.directory / "tokenizer"
    backend.save(str(directory / "tokenizer.json"))
    config = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>"}
    (directory / "tokenizer_config.json").write_text(json.dumps(config | legacy_config))
    (directory / "chat_template.jinja").write_text(read_trl_template("mistral"))
    read.hf_tokenizer = AutoTokenizer.from_pretrained(directory)

    dialogue = make_dialogue("a", "ab", "b", "a")
    (sequence,) = read.load([{"messages": dialogue}])
    assert sequence.ids.tolist() == read.tokenize_reference(dialogue)


def test_custom_special_tokens_are_not_escaped(read):
    read.set_tokenizer(("<|endoftext|>", "<plan>", "</plan>", "<|im_start|>", END), CHATML)
    dialogue = make_dialogue("U", "<plan>add</plan>18")
    ((ids, loss_mask),) = read.load([{"messages": dialogue}])
    assert ids.tolist() == read.tokenize_reference(dialogue)
    assert read.load_chat().tokenizer.decode(ids[loss_mask]) == "<plan>add</plan>18"

    (sequence,) = read.load([{"messages": make_dialogue("U", "a <|endoftext|> b")}])
    assert read.hf_tokenizer.bos_token_id not in sequence.ids


def test_named_templates_and_tokenizer_files_are_exported(train, tmp_path):
    templates = {"default": CHATML, "tool_use": read_trl_template("qwen2_5")}
    tokenizer = make_tokenizer(chat_template=templates)
    model_directory = make_model(tmp_path / "model", tokenizer=tokenizer)
    (model_directory / "tokenizer.model").write_bytes(b"pieces")
    row = make_tool_row()
    _, args = train.args(model=model_directory, data=write_jsonl(tmp_path / "tools.jsonl", [row]))
    expected_ids = tokenizer.apply_chat_template(row["messages"], [TOOL], return_dict=False)
    with train_sft.Run("train_sft.py", train_sft.Settings, args) as run:
        assert run.train[0].answers[0].ids.tolist() == expected_ids

    export_directory = launch("train_sft", *args).folder / "final"
    assert AutoTokenizer.from_pretrained(export_directory).chat_template == templates
    for file_name in ("tokenizer.model", "tokenizer_config.json"):
        assert (export_directory / file_name).read_bytes() == (model_directory / file_name).read_bytes()


def test_chat_template_kwargs_are_passed_to_the_template(read):
    read.set_tokenizer(CHATML_SPECIAL_TOKENS, read_trl_template("qwen3"))
    no_thinking = {"enable_thinking": False}
    expected = read.render_reference(make_dialogue("U"), add_generation_prompt=True, **no_thinking)
    assert expected.endswith("<think>\n\n</think>\n\n")
    assert read([{"prompt": "U"}], "prompts", chat_template_kwargs=no_thinking) == [(expected, "")]
    assert read([{"prompt": "U", "chat_template_kwargs": no_thinking}], "prompts") == [(expected, "")]

    (targets,) = read.get_targets([{"messages": make_dialogue("U", "A", "V", "B")}], chat_template_kwargs=no_thinking)
    assert targets.startswith(f"A{END}")
    with pytest.raises(UserError, match="no variable enable_thinkng"):
        read([{"prompt": "U"}], "prompts", chat_template_kwargs={"enable_thinkng": False})
