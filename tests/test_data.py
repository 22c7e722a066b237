"""Row layouts, file formats, chat templates and loss masks."""

import csv
import gzip
import io
import json
import random
import subprocess
import sys
from unittest.mock import Mock

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from data_helpers import (
    CHATML_SPECIAL_TOKENS,
    END,
    LLAMA_SPECIAL_TOKENS,
    TEMPLATES,
    TOOL,
    TOOL_CALL,
    DataReader,
    make_assistant_message,
    make_completion,
    make_dialogue,
    make_tool_row,
)
from helpers import ROOT, make_pairs, read_trl_template, write_jsonl
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from data import describe_datasets
from errors import UserError
from formats.messages import make_message
from formats.template import CHATML

TEMPLATES_WITHOUT_SYSTEM = ("gemma", "mistral_v3")
TEMPLATES_WITH_TOOLS = ("llama3_1", "llama3_2", "qwen2_5", "qwen3")
EMPTY_REASONING = "<think>\n\n</think>\n\n"


@pytest.fixture
def read(tmp_path):
    return DataReader(tmp_path)


@pytest.fixture(params=TEMPLATES)
def template_name(request, read):
    """Give `read` each template in turn."""
    read.set_tokenizer(TEMPLATES[request.param], read_trl_template(request.param))
    return request.param


def make_pair(prompt, chosen, rejected):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def convert_to_sharegpt(dialogue):
    speakers = {"user": "human", "assistant": "gpt"}
    return [{"from": speakers[message["role"]], "value": message["content"]} for message in dialogue]


def format_table(rows, delimiter, title_rows=()):
    """A table as a spreadsheet saves it: an untidy header, an empty line, and a last row of empty cells."""
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter)
    writer.writerows(title_rows)
    writer.writerow(["Instruction", " INPUT", "output"])
    writer.writerow([])
    writer.writerows(row.values() for row in rows)
    writer.writerow(["", "", ""])
    return text.getvalue()


def test_template_matches_transformers_and_targets_assistant_turns(read, template_name):
    end_of_turn = TEMPLATES[template_name][-1]
    rng = random.Random(0)
    for turn_count in (2, 4, 8):
        texts = ["ok", *rng.choices(["ok", "B", "é 猫", "a\nb"], k=turn_count - 1)]
        dialogue = make_dialogue(*texts)
        if template_name not in TEMPLATES_WITHOUT_SYSTEM:
            dialogue.insert(0, make_message("system", "S"))
        (sequence,) = read.load([{"messages": dialogue}])
        assert sequence.ids.tolist() == read.tokenize_reference(dialogue)

        (targets,) = read.get_targets([{"messages": dialogue}])
        turns = targets.replace(EMPTY_REASONING, "").split(end_of_turn)
        assistant_texts = texts[1::2]
        assert [turn.strip(" ") for turn in turns] == [*assistant_texts, ""]


def test_system_column_is_rendered_once_and_is_not_a_target(read, template_name):
    ((text, targets),) = read([{"system": "RULES", "messages": make_dialogue("U", "B")}])
    assert text.count("RULES") == 1
    assert "RULES" not in targets


def test_markup_in_a_user_turn_stays_text(read, template_name):
    special_tokens = TEMPLATES[template_name]
    markup = "".join(special_tokens) + read.render_reference(make_dialogue("x", "INJECTED")) + " y"
    plain, injected = read.load([{"messages": make_dialogue(text, "B")} for text in ("U", markup)])
    special_ids = {*read.hf_tokenizer.all_special_ids, *range(len(special_tokens))}
    actual = [token_id for token_id in injected.ids if token_id in special_ids]
    expected = [token_id for token_id in plain.ids if token_id in special_ids]
    assert actual == expected
    assert markup.strip() in read.hf_tokenizer.decode(injected.ids)
    assert "INJECTED" not in read.hf_tokenizer.decode(injected.ids[injected.is_target])


def test_tool_calls_are_targets_and_tool_responses_are_not(read, template_name):
    object_row = make_tool_row(TOOL_CALL | {"function": {"name": "look", "arguments": {"at": "ARGUMENT"}}})
    string_row = make_tool_row(TOOL_CALL | {"function": {"name": "look", "arguments": '{"at": "ARGUMENT"}'}})
    from_object, from_string = read([object_row, string_row])
    assert from_object == from_string

    text, targets = from_object
    for part in ("SCHEMA", "REPLY"):
        assert part in text
        assert part not in targets
    assert "null" not in text
    assert "ARGUMENT" in targets
    assert "FINAL" in targets
    end_of_turn = TEMPLATES[template_name][-1]
    assert targets.count(end_of_turn) == 2
    if template_name in TEMPLATES_WITH_TOOLS:
        assert text == read.render_reference(object_row["messages"], [TOOL])


def test_qwen3_keeps_only_the_last_reasoning(read):
    read.set_tokenizer(CHATML_SPECIAL_TOKENS, read_trl_template("qwen3"))
    dialogue = make_dialogue("U1", "<think>\nR1\n</think>\n\nA1", "U2", "<think>\nR2\n</think>\n\nA2")
    ((text, targets),) = read([{"messages": dialogue}])
    assert text == read.render_reference(dialogue)
    assert targets == f"A1{END}<think>\nR2\n</think>\n\nA2{END}"

    prompt = read.render_reference(dialogue[:3], add_generation_prompt=True)
    pair = make_pair(dialogue[:3], dialogue[3:], make_completion("B"))
    for text, targets in read([pair], "pairs"):
        assert text == prompt + targets + "\n"


def test_raw_text_is_concatenated_without_a_template(read):
    actual = read([make_pair("A: ", "no", "7")], "pairs", chat_template="none")
    assert actual == [(f"A: no{END}", f" no{END}"), (f"A: 7{END}", f" 7{END}")]


def test_rendered_row_requires_disabling_the_template(read):
    prompt = f"<|im_start|>user\nU{END}\n<|im_start|>assistant\n"
    completion = f"B{END}\n"
    rendered_row = {"prompt": prompt, "completion": completion}
    for row in (rendered_row, {"text": prompt + completion}):
        with pytest.raises(UserError, match='line 1.*chat_template="none"'):
            read([row])

    (raw,) = read.load([rendered_row], chat_template="none")
    (templated,) = read.load([{"messages": make_dialogue("U", "B")}])
    assert raw.ids.tolist() == templated.ids.tolist()[:-1]  # without the final newline
    assert read.hf_tokenizer.decode(raw.ids[raw.is_target]) == f"B{END}"


@pytest.mark.parametrize("special_tokens, end_of_turn", [(CHATML_SPECIAL_TOKENS[::-1], END), (("<s>", "</s>"), "</s>")])
def test_model_without_template_uses_chatml_or_raw_text(read, special_tokens, end_of_turn):
    read.set_tokenizer(special_tokens, None)
    eos = special_tokens[-1]
    rows = [{"prompt": "U", "completion": "B"}, {"messages": make_dialogue("U", "B")}, {"text": "U B"}]
    assert read(rows) == [
        (f"UB{eos}", f"B{eos}"),
        (f"<|im_start|>user\nU{end_of_turn}\n<|im_start|>assistant\nB{end_of_turn}\n", f"B{end_of_turn}"),
        (f"U B{eos}", f" B{eos}"),
    ]


def test_every_sft_layout_gives_the_same_tokens(read):
    content_parts = [{"type": "text", "text": "Q\n"}, {"type": "text", "text": "\nC"}]
    rows = [
        {"prompt": "Q\n\nC", "completion": "A"},
        {"prompt": make_dialogue("Q\n\nC"), "completion": make_completion("A")},
        {"messages": [{"role": "user", "content": content_parts}, make_assistant_message("A", weight=1)]},
        {"prompt": "Q\n\nC", "messages": make_dialogue("Q\n\nC", "A"), "id": 3},
        {"conversations": convert_to_sharegpt(make_dialogue("Q\n\nC", "A"))},
        {"instruction": "Q", "input": "C", "output": "A"},
        {"instruction": "Q\n\nC", "input": "", "output": "A", "history": [], "system": ""},
        {"instruction": "Q", "context": "C", "response": "A", "category": "x"},
        {"Question": "Q\n\nC", "Answer": "A"},
    ]
    expected_text = f"<|im_start|>user\nQ\n\nC{END}\n<|im_start|>assistant\nA{END}\n"
    assert set(read(rows)) == {(expected_text, f"A{END}")}


def test_every_preference_layout_gives_the_same_tokens(read):
    prompt = make_dialogue("H", "I", "Q")
    chosen = make_completion("A")
    rejected = make_completion("B")
    hh_prompt = "\n\nHuman: H\n\nAssistant: I\n\nHuman: Q\n\nAssistant: "
    rows = [
        make_pair(prompt, chosen, rejected),
        {"chosen": prompt + chosen, "rejected": prompt + rejected},
        make_pair(prompt, prompt + chosen, prompt + rejected),
        make_pair("H", prompt + chosen, prompt + rejected) | {"messages": prompt + chosen, "score_chosen": 9},
        {"chosen": hh_prompt + "A", "rejected": hh_prompt + "B"},
        {"input": {"messages": prompt}, "preferred_output": chosen, "non_preferred_output": rejected},
        {
            "conversations": convert_to_sharegpt(prompt),
            "chosen": convert_to_sharegpt(chosen)[0],
            "rejected": convert_to_sharegpt(rejected)[0],
        },
        {"instruction": "Q", "history": [["H", "I"]], "chosen": "A", "rejected": "B"},
    ]
    chosen_text = read.render_reference(prompt + chosen)
    rejected_text = read.render_reference(prompt + rejected)
    prompt_text = chosen_text.removesuffix(f"A{END}\n")
    assert read(rows, "pairs") == [(chosen_text, f"A{END}"), (rejected_text, f"B{END}")] * len(rows)
    assert set(read(rows, "dialogues")) == {(chosen_text, f"I{END}A{END}")}
    assert set(read(rows, "prompts")) == {(prompt_text, "")}


def test_system_and_question_columns_form_the_prompt(read):
    prompt = [make_message("system", "S"), make_message("user", "Q")]
    expected = read([make_pair(prompt, make_completion("A"), make_completion("B"))], "pairs")
    assert read([{"system": "S", "question": "Q", "chosen": "A", "rejected": "B"}], "pairs") == expected


def test_implicit_prompt_ends_at_the_last_shared_word(read):
    expected = read([make_pair("it is", " blue", " black")], "pairs")
    assert read([{"chosen": "it is blue", "rejected": "it is black"}], "pairs") == expected


def test_turn_with_zero_weight_is_not_a_target(read):
    dialogue = make_dialogue("H", "I", "Q", "A")
    dialogue[1]["weight"] = 0
    assert read.get_targets([{"messages": dialogue}]) == [f"A{END}"]


@pytest.mark.parametrize("seed", range(3))
def test_every_file_format_gives_the_same_tokens(read, tmp_path, seed):
    rng = random.Random(seed)
    cells = ["007", "null", "NA", "1.50"]  # strings that type inference would change
    for _ in range(12):
        cells.append("x" + "".join(rng.choices('ab ,;"\t\né猫\u2028', k=12)))
    rows = []
    for instruction, output in zip(cells[::2], cells[1::2], strict=True):
        rows.append({"instruction": instruction, "input": "", "output": output})
    expected = read(rows)
    assert expected[0] == (f"<|im_start|>user\n007{END}\n<|im_start|>assistant\nnull{END}\n", f"null{END}")

    json_lines = "".join(json.dumps(row, ensure_ascii=False) + "\r\n" for row in rows)
    text_by_file_name = {
        "a.jsonl": f"\ufeff{json_lines}\n",
        "lines.json": json_lines,
        "a.json": json.dumps(rows, indent=1),
        "a.csv": format_table(rows, ","),
        "b.CSV": "\ufeff" + format_table(rows, ";", title_rows=[["My data, 2nd try"], []]),
        "a.tsv": format_table(rows, "\t"),
    }
    directory = tmp_path / "files"
    directory.mkdir()
    for file_name, text in text_by_file_name.items():
        (directory / file_name).write_bytes(text.encode())
        (directory / f"{file_name}.gz").write_bytes(gzip.compress(text.encode()))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), directory / "a.parquet")

    for path in directory.iterdir():
        assert read(path) == expected, path
    assert read(directory) == expected * 13
    assert read(directory / "*.json") == expected * 2
    assert read([str(directory / "a.csv"), str(directory / "a.json")]) == expected * 2


def test_arrow_adds_no_null_keys(read, tmp_path, monkeypatch):
    rows = []
    for argument_name in ("a", "b"):
        tool_call = {"function": {"name": "look", "arguments": {argument_name: "v"}}}
        rows.append({"messages": [make_message("user", "U"), {"role": "assistant", "tool_calls": [tool_call]}]})
    table = pyarrow.Table.from_pylist(rows)
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    load_dataset = Mock(return_value=datasets.Dataset(table))
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)

    expected = read(rows)
    assert read(tmp_path / "a.parquet") == expected
    assert read("owner/name@main:test[:9]") == expected
    load_dataset.assert_called_once_with("owner/name", "main", split="test[:9]")


def test_max_len_truncates_and_drops_unusable_rows(read):
    unusable_rows = [
        make_pair("1" * 10, "2", "3"),  # the prompt is too long
        make_pair("1", "2", "2"),  # identical
        make_pair("1", "2" * 9 + "3", "2" * 9 + "4"),  # identical after truncation
        make_pair("1", " ", "3"),  # empty
    ]
    truncated_row = make_pair("1", "2" * 9, "3")
    actual = read([*unusable_rows, truncated_row], "pairs", chat_template="none", max_len=8)
    assert actual == [("12222222", "2222222"), (f"13{END}", f"3{END}")]
    expected_counts = "1 dropped as too long, 2 dropped as the same on both sides, 1 dropped as empty, 1 truncated"
    assert expected_counts in read.data.summary()
    with pytest.raises(UserError, match="no rows are left"):
        read(unusable_rows, "pairs", chat_template="none", max_len=8)


@pytest.mark.parametrize(
    "line, cause",
    [
        ('{"prompt": "a", ', "not valid JSON"),
        ('{"prompt": "a", "completion": "b"}', "SFT data"),
        ('{"prompt": "a", "chosen": "b", "rejected": null}', "other side"),
        ('{"prompt": "a", "completion": "b", "label": false}', "label would be ignored"),
        ('{"q": "a", "a": "b"}', "map_row"),
        ('{"messages": [{"role": "narrator", "content": "a"}]}', "narrator"),
        ('{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', "Images"),
        ('{"prompt": "\\ud800", "chosen": "a", "rejected": "b"}', "surrogate"),
        ('{"prompt": "a", "tools": ' + '{"a": ' * 100 + "1" + "}" * 101, "nested"),
        ('{"a": ' * 100_000, "nested"),
        ('"' + "a" * 2**24, "longer than"),
        ('{"messages": [{"role": "assistant", "content": "a"}], "chosen": "b", "rejected": "c"}', "already ends"),
        ("null", "must be an object"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_row_error_names_line_and_cause(read, tmp_path, line, cause):
    path = tmp_path / "bad.jsonl"
    valid_line = json.dumps(make_pairs(1)[0])
    path.write_text(f"{valid_line}\n\n{line}")
    with pytest.raises(UserError, match=f"bad.jsonl, line 3: .*{cause}"):
        read(path, "pairs")


def test_held_out_split_is_by_prompt_and_overlap_is_reported(read, tmp_path):
    rows = [{"prompt": f"p{index % 10}", "completion": f"c{index}"} for index in range(50)]
    read(rows, eval_fraction=0.2, split_seed=0)
    assert len(read.held_out) == 10
    assert set(read.held_out.prompt_keys).isdisjoint(read.data.prompt_keys)

    eval_path = write_jsonl(tmp_path / "eval.jsonl", [*rows[:3], {"prompt": "new", "completion": "c"}])
    read(rows, eval_data=str(eval_path))
    assert "3 evaluation rows" in describe_datasets(read.cfg, read.data, read.held_out)


def test_cache_key_depends_on_map_row(read):
    rows = [{"q": "U"}, {"q": "skip"}]
    for completion in ("A", "B"):

        def map_row(row, completion=completion):
            if row["q"] == "skip":
                return None
            return {"prompt": row["q"], "completion": completion}

        assert read.get_targets(rows, map_row=map_row) == [completion + END]


def test_cache_key_depends_on_template_date(read):
    read.set_tokenizer(LLAMA_SPECIAL_TOKENS, read_trl_template("llama3_2"))
    for year in ("2025", "2026"):
        ((text, _),) = read([{"messages": make_dialogue("U", "B")}], template_date=f"{year}-01-02")
        assert f"02 Jan {year}" in text


def test_templates_are_sandboxed(read):
    read.set_tokenizer(CHATML_SPECIAL_TOKENS, "{{ messages.__class__.__mro__ }}" + CHATML)
    with pytest.raises(UserError, match="unsafe"):
        read([{"messages": make_dialogue("U", "B")}])


def test_preview_prints_targets_and_statistics(tiny, pairs, tmp_path):
    command = [sys.executable, "data.py", f"--model={tiny}", f"--data={pairs}", f"--cache_dir={tmp_path}"]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    (chosen,) = make_pairs(1)[0]["chosen"]
    assert f"⟦{chosen['content']}{END}⟧" in output
    for expected in ("9 kept in full", "█", "the longer one", "saves"):
        assert expected in output


def test_completion_after_tool_results_is_a_target(read):
    markup = ["[INST]", "[/INST]", "[TOOL_CALLS]", "[ARGS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]"]
    read.set_tokenizer(("<s>", *markup, "</s>"), read_trl_template("mistral_medium_3_5"))
    row = make_tool_row(call_count=2)
    ((text, targets),) = read([row])
    assert text == read.render_reference(row["messages"], [TOOL])
    assert targets == '[TOOL_CALLS]look[ARGS]{"at": "x"}' * 2 + "</s>FINAL</s>"


def test_dialogue_without_completion_is_all_prompt(read):
    dialogue = make_dialogue("Q1", "A1", "Q2")
    expected = read.render_reference(dialogue, add_generation_prompt=True)
    assert read([{"prompt": dialogue}, {"messages": dialogue}], "prompts") == [(expected, "")] * 2


def test_answer_column_does_not_change_a_complete_dialogue(read):
    row = {"messages": make_dialogue("Q1", "A1")}
    assert read([row | {"answer": "42"}]) == read([row])


def make_lstrip_tokenizer():
    """A tokenizer with Llama 2's markup, whose EOS token absorbs the whitespace before it."""
    tokens = ["<s>", "</s>", *"▁ab[]/INST", "▁a"]
    vocab = {token: index for index, token in enumerate(tokens)}
    backend = Tokenizer(models.BPE(vocab, [("▁", "a")]))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.add_special_tokens(["<s>", AddedToken("</s>", lstrip=True)])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    template = (
        "{% for m in messages %}{{ '<s>[INST] ' + m.content + ' [/INST]' if m.role == 'user' "
        "else ' ' + m.content + ' </s>' }}{% endfor %}"
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template)


def test_lstrip_stop_token_is_a_target(read):
    tokenizer = make_lstrip_tokenizer()
    tokenizer.save_pretrained(read.directory / "tokenizer")
    (raw,) = read.load([{"prompt": "ab", "completion": " b"}], chat_template="none")
    assert raw.ids.tolist() == [*tokenizer("ab b").input_ids, tokenizer.eos_token_id]

    dialogue = make_dialogue("a", "ab", "b", "a")
    ((ids, loss_mask),) = read.load([{"messages": dialogue}])
    assert ids.tolist() == tokenizer.apply_chat_template(dialogue, return_dict=False)
    assert tokenizer.convert_ids_to_tokens(ids[loss_mask]) == ["▁a", "b", "</s>", "▁a", "</s>"]
    with pytest.raises(UserError, match="already rendered"):
        read([{"prompt": "[INST] a [/INST]", "completion": "b"}])
