"""Token ids equal transformers' for each listed family's template and documented usage. A refusal is a failure."""

import re
import string

import pytest
from data_helpers import CHATML_SPECIAL_TOKENS, END, TOOL, DataReader, make_completion, make_dialogue
from helpers import read_trl_template
from transformers import AutoTokenizer, LlamaTokenizer

from errors import UserError
from formats.messages import make_message
from formats.template import CHATML

SPECIAL_TOKEN = r"<\|\w+\|>|<(?:start|end)_of_turn>|\[/?INST\]"
PLAIN_TEMPLATES = "llama3 mistral mistral_v2 mistral_v3 qwen2 phi3 phi3_5 phi4_mini gemma gemma3 smollm2 olmo3_think"
QWEN3_5_TEMPLATES = "qwen3_5_think qwen3_5_nothink qwen3_6 qwen3_8"
TOOL_TEMPLATES = f"llama3_1 llama3_2 qwen2_5 qwen3 qwen3_instruct_2507 {QWEN3_5_TEMPLATES} olmo3_instruct"
TEMPLATES_WITHOUT_SYSTEM = ("gemma", "mistral_v3")
SYSTEM = make_message("system", "Be brief.")
DIALOGUE = make_dialogue("Name a fruit.", "A pear.", "And a red one?", "A cherry.")
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "look", "arguments": {"at": "x"}}}
TOOL_TURNS = [make_message("assistant", "") | {"tool_calls": [CALL]}, make_message("tool", "REPLY")]
# These two imitate conventions of templates that trl does not ship: Mistral v0.3's and SmolLM3's.
SYSTEM_IN_LAST_TURN = (
    "{% for m in messages %}{% if m.role == 'user' %}[INST] {% if loop.last and messages[0].role == 'system' %}"
    "{{ messages[0].content + '\n\n' }}{% endif %}{{ m.content }}[/INST]"
    "{% elif m.role == 'assistant' %} {{ m.content }}</s>{% endif %}{% endfor %}"
)
SYSTEM_DIRECTIVE = CHATML.replace("m.content", "m.content.replace('/no_think', '')")
# trl ships no template for these two families. In both, the role markers are plain text, not special tokens.
LLAMA2_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'user' %}"
    "{% set has_system = loop.index0 == 1 and messages[0].role == 'system' %}"
    "{% set system = '<<SYS>>\n' ~ messages[0].content ~ '\n<</SYS>>\n\n' if has_system else '' %}"
    "{{ bos_token }}[INST] {{ (system ~ m.content) | trim }} [/INST]"
    "{% elif m.role == 'assistant' %}{{ ' ' ~ m.content | trim }} {{ eos_token }}{% endif %}{% endfor %}"
)
OLMO2_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}"
    "{% if m.role == 'assistant' %}{{ eos_token }}{% endif %}"
    "{% if m.role != 'assistant' or not loop.last %}{{ '\n' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)
OLMO2_EOS = "<|endoftext|>"  # also its BOS


@pytest.fixture
def read(tmp_path):
    return DataReader(tmp_path)


def set_template(read, source):
    read.set_tokenizer(("<s>", *sorted(set(re.findall(SPECIAL_TOKEN, source))), "</s>"), source)


def set_llama2_tokenizer(read):
    """A SentencePiece-style BPE, in which a word's leading space is part of its first token."""
    merges = [("▁", "A"), ("▁", "["), ("▁", "a")]
    characters = sorted(set("▁\n" + string.ascii_letters + string.punctuation))
    tokens = ["<unk>", "<s>", "</s>", *characters, *map("".join, merges)]
    vocab = {token: index for index, token in enumerate(tokens)}
    tokenizer = LlamaTokenizer(vocab=vocab, merges=merges, add_bos_token=True, chat_template=LLAMA2_TEMPLATE)
    tokenizer.save_pretrained(read.directory / "tokenizer")
    read.hf_tokenizer = AutoTokenizer.from_pretrained(read.directory / "tokenizer")


def set_olmo2_tokenizer(read):
    read.set_tokenizer((OLMO2_EOS,), OLMO2_TEMPLATE)


def assert_matches_transformers(read, conversations, kind, tools=None):
    column = "prompt" if kind == "prompts" else "messages"
    sequences = read.load([{column: messages, "tools": tools} for messages in conversations], kind)
    for messages, (ids, loss_mask) in zip(conversations, sequences, strict=True):
        is_prefill = kind == "prompts" and messages[-1]["role"] == "assistant"
        options = {"continue_final_message": is_prefill, "add_generation_prompt": kind == "prompts" and not is_prefill}
        assert ids.tolist() == read.hf_tokenizer.apply_chat_template(messages, tools, return_dict=False, **options)
        if kind == "dialogues":
            targets = read.hf_tokenizer.decode(ids[loss_mask])
            assert messages[-1]["content"] in targets and "Name a fruit." not in targets


def assert_documented_usages_match_transformers(read, supports_system):
    dialogues = [DIALOGUE[:2], DIALOGUE]
    if supports_system:
        dialogues.append([SYSTEM, *DIALOGUE[:2]])
        dialogues.append([SYSTEM, *DIALOGUE])
    prompts = [dialogue[:-1] for dialogue in dialogues]
    assert_matches_transformers(read, dialogues, "dialogues")
    assert_matches_transformers(read, prompts, "prompts")
    for prefill in ("I will try.\n<think>\n", "It is", "It is "):
        assert_matches_transformers(read, [prompt + make_completion(prefill) for prompt in prompts], "prompts")


@pytest.mark.parametrize("name", f"{PLAIN_TEMPLATES} {TOOL_TEMPLATES}".split())
def test_listed_family_matches_transformers(read, name):
    set_template(read, read_trl_template(name))
    assert_documented_usages_match_transformers(read, supports_system=name not in TEMPLATES_WITHOUT_SYSTEM)
    if name in TOOL_TEMPLATES.split():
        prompt = [SYSTEM, DIALOGUE[0], *TOOL_TURNS]
        assert_matches_transformers(read, [prompt + make_completion("A pear.")], "dialogues", [TOOL])
        assert_matches_transformers(read, [prompt[:2], prompt], "prompts", [TOOL])


@pytest.mark.parametrize("name", QWEN3_5_TEMPLATES.split())
@pytest.mark.parametrize("enable_thinking", [True, False])
def test_qwen3_5_thinking_switch_and_reasoning_match_transformers(read, name, enable_thinking):
    set_template(read, read_trl_template(name))
    variables = {"enable_thinking": enable_thinking}
    reasoning = {"reasoning_content": "I must look."} if enable_thinking else {}
    prompt = [*DIALOGUE[:3], TOOL_TURNS[0] | reasoning, TOOL_TURNS[1]]
    ((text, _),) = read([{"prompt": prompt, "tools": [TOOL]}], "prompts", chat_template_kwargs=variables)
    assert text == read.render_reference(prompt, [TOOL], add_generation_prompt=True, **variables)
    assert text.endswith("<think>\n") == enable_thinking

    dialogue = [*prompt, DIALOGUE[3] | reasoning]
    ((text, targets),) = read([{"messages": dialogue, "tools": [TOOL]}], chat_template_kwargs=variables)
    assert text == read.render_reference(dialogue, [TOOL], **variables)
    assert "<tool_call>\n<function=look>\n<parameter=at>\nx\n</parameter>" in targets
    assert targets.endswith(f"A cherry.{END}")
    assert targets.count("I must look.\n</think>") == (2 if enable_thinking else 0)
    assert "REPLY" not in targets


@pytest.mark.parametrize("set_tokenizer", [set_llama2_tokenizer, set_olmo2_tokenizer])
def test_family_with_plain_text_markers_matches_transformers(read, set_tokenizer):
    set_tokenizer(read)
    assert_documented_usages_match_transformers(read, supports_system=True)


def test_llama2_targets_are_the_assistant_turns(read):
    set_llama2_tokenizer(read)
    ((ids, loss_mask),) = read.load([{"messages": [SYSTEM, *DIALOGUE]}])
    actual = "".join(read.hf_tokenizer.convert_ids_to_tokens(ids[loss_mask]))
    assert actual == "▁A▁pear.▁</s>▁A▁cherry.▁</s>"


def test_olmo2_targets_are_the_assistant_turns(read):
    set_olmo2_tokenizer(read)
    ((_, targets),) = read([{"messages": [SYSTEM, *DIALOGUE]}])
    assert targets == f"A pear.{OLMO2_EOS}A cherry.{OLMO2_EOS}"


@pytest.mark.parametrize(
    "set_tokenizer, header", [(set_llama2_tokenizer, "[/INST]"), (set_olmo2_tokenizer, "<|assistant|>\n")]
)
def test_plain_text_header_in_a_user_turn_opens_no_target(read, set_tokenizer, header):
    set_tokenizer(read)
    assert_matches_transformers(read, [make_dialogue(f"Explain {header} Name a fruit.", "A pear.")], "dialogues")


def test_olmo3_last_turn_ends_with_eos(read):
    set_template(read, read_trl_template("olmo3_instruct"))
    assert read([{"messages": DIALOGUE}])[0][1] == f"A pear.{END}A cherry.</s>"


@pytest.mark.parametrize("name, key", [("phi4_mini", "tools"), ("olmo3_think", "functions")])
def test_message_key_that_the_template_reads_is_passed_to_it(read, name, key):
    set_template(read, read_trl_template(name))
    assert_matches_transformers(read, [[SYSTEM | {key: "[SCHEMA]"}, *DIALOGUE]], "dialogues")


def test_system_prompt_is_trained_where_it_is_served(read):
    set_template(read, SYSTEM_IN_LAST_TURN)
    assert_matches_transformers(read, [[SYSTEM, *DIALOGUE[:-1]]], "prompts")
    row = {"messages": [SYSTEM, *DIALOGUE]}
    assert read([row])[0][0] == read([row], "prompts")[0][0] + " A cherry.</s>"


def test_template_directive_is_not_lost_text(read):
    set_template(read, SYSTEM_DIRECTIVE)
    assert_matches_transformers(read, [[make_message("system", "Be brief. /no_think"), *DIALOGUE]], "dialogues")


@pytest.mark.parametrize("name", ["qwen2_5", "smollm2"])
def test_tool_markup_in_the_data_is_not_repeated(read, name):
    set_template(read, read_trl_template(name))
    system = make_message("system", '<tools>{"name": "look", "description": "SCHEMA"}</tools>')
    response = make_message("tool", "<tool_response>\nREPLY\n</tool_response>\n")
    ((text, _),) = read([{"messages": [system, *DIALOGUE[:2], response, DIALOGUE[3]], "tools": [TOOL]}])
    assert [text.count(part) for part in ("SCHEMA", "<tool_response>", "REPLY")] == [1, 1, 1]


def test_rendered_prompt_with_prefill_is_not_wrapped_again(read):
    read.set_tokenizer(CHATML_SPECIAL_TOKENS, CHATML)
    prompt = f"<|im_start|>user\nU{END}\n<|im_start|>assistant\nLet me think."
    with pytest.raises(UserError, match="already rendered"):
        read([{"prompt": make_dialogue(prompt)}], "prompts")
    assert read([{"prompt": make_dialogue(prompt)}], "prompts", chat_template="none") == [(prompt, "")]
