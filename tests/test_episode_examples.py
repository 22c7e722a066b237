"""examples/calculator.py and examples/box_game.py: their rules, their data, and their commands on a tiny model."""

import json

import pytest
from helpers import ROOT, make_tokenizer, read_metrics, read_trl_template

import eval as eval_script
import train_grpo
import train_sft
from bench.speed.rewards import hash_reward
from configurator import Config
from data import load_chat, prepare_dataset
from examples import box_game, calculator
from files import iter_log

BOX_ROW = {"prompt": [{"role": "user", "content": "Play."}], "box": "blue", "code": 417}
CALCULATOR_ROW = calculator.make_rows(1)[0] | {"result": -42}


def play_episode(example, row, replies):
    """The score, and the contents of the environment's messages. The episode must end at the last of `replies`."""
    episode = example.run_episode(row["prompt"], row)
    messages = next(episode)
    for reply in replies[:-1]:
        messages = episode.send(reply)
    with pytest.raises(StopIteration) as end:
        episode.send(replies[-1])
    new_messages = messages[len(row["prompt"]) :]
    return end.value.value, [message["content"] for message in new_messages if message["role"] != "assistant"]


def format_call(name="calculate", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.mark.parametrize(
    "replies, expected_score, expected_outcomes",
    [
        (["open blue", "say 417\n"], 1, ["The code is 417."]),
        (["open red", "open blue", "say 417"], 1, ["Empty.", "The code is 417."]),
        (["open red", "open red", "open blue"], 0, ["Empty.", "Empty."]),
        (["say 418", "open red open blue", "say 4170"], 0, ["Wrong.", "Wrong."]),
        (["", "open", "417"], 0, ["Wrong.", "Wrong."]),
    ],
)
def test_box_game_reveals_and_rewards_only_the_rows_code(replies, expected_score, expected_outcomes):
    assert play_episode(box_game, BOX_ROW, replies) == (expected_score, expected_outcomes)


def test_box_game_transcripts_win_at_the_stated_rate():
    rows = box_game.make_rows()
    scores = []
    for row in rows:
        messages = box_game.make_transcript(row)["messages"]
        replies = [message["content"] for message in messages if message["role"] == "assistant"]
        scores.append(play_episode(box_game, row, replies)[0])
    assert sum(scores) / len(rows) == pytest.approx(13 / 36, abs=0.04)


def test_box_game_held_out_codes_occur_in_no_training_data():
    training_text = json.dumps([box_game.sft["data"], box_game.grpo["data"]])
    assert [row["code"] for row in box_game.grpo["eval_data"] if str(row["code"]) in training_text] == []


def test_calculator_reads_a_call_in_the_format_of_qwen3_5():
    tokenizer = make_tokenizer(chat_template=read_trl_template("qwen3_5_nothink"))
    transcript = calculator.make_transcript(CALCULATOR_ROW | {"arguments": {"a": 6, "op": "*", "b": -7}})
    reply = tokenizer.apply_chat_template(transcript["messages"][:2], tokenize=False)
    assert "<function=calculate>" in reply
    assert play_episode(calculator, CALCULATOR_ROW, [reply, "It is -42."]) == (1, ["-42"])


def test_calculator_runs_every_call_of_a_turn():
    calls = f"Let me see. {format_call(a=6, op='*', b=-7)} {format_call(a=1, op='-', b=43)}"
    assert play_episode(calculator, CALCULATOR_ROW, [calls, "It is -42."]) == (1, ["-42", "-42"])


@pytest.mark.parametrize(
    "call, expected_error",
    [
        ("<tool_call>6 * 7</tool_call>", "Extra data"),
        ("<tool_call>[]</tool_call>", "name must be one of calculate"),
        ('<tool_call>{"name": "calculate"}</tool_call>', "the keys a, op, b"),
        (format_call("print", a=6, op="*", b=7), "name must be one of calculate"),
        (format_call(a=6, op="*"), "the keys a, op, b"),
        (format_call(a="6", op="*", b=7), "a must have the type integer"),
        (format_call(a=6, op="*", b=True), "b must have the type integer"),
        (format_call(a=6, op="**", b=7), "op must be one of +, -, *"),
    ],
)
def test_calculator_returns_an_error_message_for_an_invalid_call(call, expected_error):
    score, [result] = play_episode(calculator, CALCULATOR_ROW, [call, "42"])
    assert score == 0
    assert result.startswith("Error: ") and expected_error in result


def test_calculator_takes_its_schema_from_the_row():
    row = json.loads(json.dumps(CALCULATOR_ROW))
    row["tools"][0]["function"]["parameters"]["properties"]["op"]["enum"] = ["+"]
    _, results = play_episode(calculator, row, [format_call(a=6, op="*", b=7), "42"])
    assert results == ["Error: op must be one of +"]


def test_calculator_scores_zero_without_an_answer():
    score, _ = play_episode(calculator, CALCULATOR_ROW, [f"{format_call(a=6, op='*', b=-7)} -42"] * 3)
    assert score == 0


def test_calculator_transcript_targets_win_the_episode(tiny, tmp_path):
    """The text that SFT trains on is the text that `run_episode` parses."""
    [row] = calculator.make_rows(1)
    cfg = Config(model=str(tiny), cache_dir=str(tmp_path))
    chat = load_chat(cfg)
    [sequence] = prepare_dataset([calculator.make_transcript(row)], cfg, chat, "dialogues")[0].answers
    target_ids = sequence.ids[sequence.is_target].tolist()
    first_end = target_ids.index(chat.end_of_turn)
    replies = [chat.tokenizer.decode(target_ids[:first_end]), chat.tokenizer.decode(target_ids[first_end + 1 : -1])]
    assert play_episode(calculator, row, replies) == (1, [str(row["result"])])


@pytest.mark.parametrize("example, expected_turns", [(box_game, 3), (calculator, 1)], ids=["box_game", "calculator"])
def test_example_commands_run_in_order(example, expected_turns, tiny, tmp_path, monkeypatch):
    """A random model makes no legal move and no tool call, so a second reward breaks the ties."""
    monkeypatch.chdir(tmp_path)
    config_path = str(ROOT / example.__file__)
    common = {"cache_dir": "cache", "max_new_tokens": 4}
    held_out = {"eval_data": example.grpo["eval_data"][:2]}
    train_sft.main([config_path, common | {"model": str(tiny), "max_steps": 1}])
    train_grpo.main([config_path, common | held_out | {"max_steps": 1, "reward": hash_reward}])
    result = eval_script.main([config_path, common | held_out])

    output_directory = tmp_path / example.grpo["out_dir"]
    last_line = read_metrics(output_directory)[-1]
    assert last_line["episodes/mean_turns"] == expected_turns
    assert last_line["grad_norm"] > 0
    assert last_line["rewards/run_episode/mean"] == 0
    assert len(list(iter_log(output_directory / "rollouts.jsonl"))) == example.grpo["num_samples"]
    assert result.metrics["rows"] == 2
    assert result.metrics["objective/pass@4"] == 0
