"""Token ids, prompts and stop tokens, with transformers as the oracle."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
from lalamo import AssistantMessage, ChatCodec, LanguageModel, SystemMessage, UserMessage
from random_model import made_up_text
from stock import write_records
from tokenizer_folders import TEMPLATES, write_tokenizer
from tokenizers import Tokenizer, pre_tokenizers

from launcher.lane import LaneError
from launcher.plugins import load_lane
from launcher_jobs.data.tokenizing import RowReader
from launcher_jobs.inputs.data import WeightedSource
from launcher_jobs.inputs.library import transformers
from launcher_jobs.runtime.mesh import on_host
from launcher_jobs.tokens import reading
from launcher_jobs.tokens.checking import check_tokenizers
from launcher_jobs.tokens.reading import read_tokens
from launcher_jobs.tokens.remembering import saved_tokens

# sentencepiece's bindings warn as they are imported.
pytestmark = pytest.mark.filterwarnings("ignore:builtin type [sS]wig:DeprecationWarning")

SYSTEM = {"role": "system", "content": "the old town"}
USER = {"role": "user", "content": "a <red> bird's café\n"}
ANSWER = {"role": "assistant", "content": "sings slowly"}
CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "find", "arguments": {"é": "<"}}}]}
RESULT = {"role": "tool", "content": "ten stones"}
TOOLS = [{"type": "function", "function": {"name": "find", "description": "Finds <things>"}}]


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "model")


@pytest.fixture
def rows(folder, model, tmp_path):
    """Tokenizes records with what a lalamo folder would hold of the folder's tokenizer."""

    def tokenize(*records, warn=pytest.fail, on_bad_row="error", **more):
        tokens = read_tokens(folder)
        special = {name: tokens.template.special_tokens.get(name) for name in ("bos_token", "eos_token")}
        config = replace(model.token_codec.config, prompt_template=tokens.saved_template, **special)
        source = WeightedSource(source=write_records(tmp_path / "a.jsonl", *records), on_bad_row=on_bad_row)
        reader = RowReader((source,), ChatCodec(config, tokens.tokenizer), "", 900, warn, **more)
        return [row for _, row in reader.first(len(records))]

    return tokenize


def oracle(folder):
    tokenizer = transformers().AutoTokenizer.from_pretrained(folder)
    tokenizer.backend_tokenizer.model.dropout = None
    return tokenizer


def chat_ids(tokenizer, messages, **more):
    return tokenizer.apply_chat_template(messages, return_dict=False, **more)


def assert_answer(row, tokenizer, messages, answer, **more):
    assert row.ids == chat_ids(tokenizer, messages, **more)[: len(row.ids)]
    assert tokenizer.decode(row.ids[row.start :]).strip() == answer + "<|done|>"


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("kind", ["json", "left from training", "merges", "sentencepiece"])
def test_rows_have_the_ids_of_transformers(folder, rows, kind, template):
    expected = oracle(write_tokenizer(folder, kind, TEMPLATES[template]))
    chat, text = [SYSTEM, USER, ANSWER, USER, ANSWER], made_up_text(1, 40)
    answered, prompt, plain = rows({"messages": chat}, {"messages": chat[:-1]}, {"text": text})
    assert_answer(answered, expected, chat, "sings slowly")
    assert prompt.ids == chat_ids(expected, chat[:-1], add_generation_prompt=True) and prompt.start == len(prompt.ids)
    assert plain.ids == expected.encode(text)


@pytest.mark.parametrize(("kind", "template"), [("sentencepiece", "indented"), ("left from training", "tools")])
def test_stock_lalamo_gives_the_same_prompts_and_stops(run_lane, folder, kind, template):
    expected = oracle(write_tokenizer(folder, kind, TEMPLATES[template]))
    (folder / "generation_config.json").write_text('{"eos_token_id": [9, 10], "temperature": 0.5}')
    with on_host() as host:
        stock = LanguageModel.load(run_lane("model.import", model=folder)[0] / "model", host)
    question = UserMessage(USER["content"])
    request = [SystemMessage(SYSTEM["content"]), question, AssistantMessage(None, ANSWER["content"]), question]
    prompt = chat_ids(expected, [SYSTEM, USER, ANSWER, USER], add_generation_prompt=True)
    assert stock.token_codec.encode_request(request) == prompt
    generation = stock.config.generation_config
    assert set(generation.stop_token_ids) == {1, 9, 10, *expected.convert_tokens_to_ids(["</s>", "<|done|>"])}
    assert generation.temperature == 0.5


@pytest.mark.parametrize("form", ["list", "files"])
def test_named_templates_travel_with_the_model(folder, rows, form):
    named = [{"name": "tool_use", "template": TEMPLATES["tools"]}, {"name": "default", "template": TEMPLATES["turns"]}]
    write_tokenizer(folder, template=named if form == "list" else "outdated")
    if form == "files":
        (folder / "chat_template.jinja").write_text(TEMPLATES["turns"])
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates/tool_use.jinja").write_text(TEMPLATES["tools"])
    reasoned = [USER, CALL, RESULT, ANSWER | {"reasoning_content": "ten"}]
    chats = [{"messages": [USER, ANSWER]}, *({"messages": each, "tools": TOOLS} for each in ([USER, CALL], reasoned))]
    plain, call, after_call = rows(*chats)
    assert_answer(plain, oracle(folder), [USER, ANSWER], "sings slowly")
    assert_answer(call, oracle(folder), [USER, CALL], '<call>{"name": "find", "arguments": {"é": "<"}}</call>', tools=TOOLS)  # fmt: skip
    assert_answer(after_call, oracle(folder), reasoned, "ten</think>sings slowly", tools=TOOLS)


def test_the_template_of_a_processor_is_used_if_the_tokenizer_has_none(folder):
    write_tokenizer(folder, template=None)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATES["turns"]}))
    assert read_tokens(folder).saved_template == TEMPLATES["turns"]


def test_no_step_of_the_pre_tokenizer_is_dropped(folder, capsys):
    path = str(write_tokenizer(folder, tokenizer_class="GPT2Tokenizer") / "tokenizer.json")
    trained = Tokenizer.from_file(path)
    trained.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), trained.pre_tokenizer])
    trained.save(path)
    pieces = read_tokens(folder).tokenizer.pre_tokenizer.pre_tokenize_str("a  12")
    assert [piece for piece, _ in pieces] == ["a", "ĠĠ", "1", "2"]
    for _ in ("read", "remembered"):
        saved_tokens(folder)
        assert "drops Digits" in capsys.readouterr().err


def test_an_answer_may_quote_a_stop_token(folder, rows):
    chat = [USER, {"role": "assistant", "content": "a</s>bird<|done|>"}]
    expected = oracle(write_tokenizer(folder, template=TEMPLATES["indented"]))
    assert_answer(rows({"messages": chat})[0], expected, chat, chat[1]["content"])


def test_content_parts_reach_the_template_joined(folder, rows):
    expected = oracle(write_tokenizer(folder))
    parts = [{"type": "text", "text": "a "}, {"type": "text", "text": "bird"}]
    (row,) = rows({"messages": [USER, ANSWER | {"content": parts}]})
    assert_answer(row, expected, [USER, ANSWER | {"content": "a bird"}], "a bird")


def test_what_the_template_ignores_is_counted_or_refused(folder, rows):
    write_tokenizer(folder, template=TEMPLATES["turns"].replace("in messages", "in messages if m.role != 'tool'"))
    call, warnings = CALL | {"content": "wait"}, []
    chat = {"messages": [USER, call, RESULT, ANSWER | {"reasoning_content": "ten"}], "tools": TOOLS}
    rows({"messages": [USER, ANSWER]}, chat, chat, warn=warnings.append)
    for name, warning in zip(
        ["`tools`", "`tool_calls`", "`tool` messages", "`reasoning_content`"], warnings, strict=True
    ):
        assert f"{name} in 2 of 3 chats" in warning and "a.jsonl, line 2" in warning
    with pytest.raises(LaneError, match=r"line 1: .* leaves out the answer's tool_calls"):
        rows({"messages": [USER, call]})


def test_a_refusal_by_the_template_names_the_line_and_can_be_skipped(folder, rows):
    write_tokenizer(folder, template=TEMPLATES["indented"])
    chats, warnings = [{"messages": [USER, ANSWER]}, {"messages": [USER, SYSTEM, ANSWER]}], []
    with pytest.raises(LaneError, match=r"a\.jsonl, line 2: .*The system message comes first"):
        rows(*chats)
    assert len(rows(*chats, on_bad_row="skip", warn=warnings.append)) == 1 and "line 2" in warnings[0]


def test_a_template_that_reads_the_clock_is_reported(folder, rows):
    write_tokenizer(folder, template="{{ strftime_now('%Y') }}" + TEMPLATES["turns"])
    warnings = []
    (row,) = rows({"messages": [USER, ANSWER]}, warn=warnings.append)
    assert_answer(row, oracle(folder), [USER, ANSWER], "sings slowly")
    assert "today's date" in warnings[0]


@pytest.mark.parametrize("record", [{"text": "a <late> bird"}, {"prompt": "<late>"}, {"input_ids": [1, 2, 330]}])
def test_an_id_beyond_the_table_is_refused(folder, rows, record):
    write_tokenizer(folder, additional_special_tokens=["<late>"])
    table_rows = oracle(folder).convert_tokens_to_ids("<late>")
    record = {"input_ids": [1, 2, table_rows]} if "input_ids" in record else record
    with pytest.raises(LaneError, match=r"line 2: .*'<late>'.*embedding table"):
        rows({"text": "a red bird"}, record, table_rows=table_rows)


def test_stop_tokens_come_from_every_declaration_and_from_no_default(folder):
    write_tokenizer(folder)
    config = json.loads((folder / "config.json").read_text()) | {"text_config": {"eos_token_id": [7]}}
    del config["eos_token_id"]
    (folder / "config.json").write_text(json.dumps(config))
    assert read_tokens(folder).stop_ids == (1, 3, 7)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"split_special_tokens": True}, "split_special_tokens"),
        ({"tokenizer_class": "ByT5Tokenizer"}, "tokenizer_class"),
        ({"template": [{"name": "rag", "template": "x"}]}, "chat_template .* 'default'"),
        ({"template": "{% for m in messages %}"}, "chat_template .*endfor"),
        ({"template": "{{ raise_exception is defined }}"}, "chat_template .*other prompts"),
        ({"template": "{{ messages.__class__.__name__ }}"}, "chat_template .*unsafe"),
    ],
)
def test_planning_refuses_what_would_differ(folder, settings, named):
    lane = load_lane("model.import")
    lane.require(lane.settings(model=write_tokenizer(folder)))
    with pytest.raises(LaneError, match=named):
        lane.require(lane.settings(model=write_tokenizer(folder, **settings)))


def test_planning_and_importing_read_an_unchanged_tokenizer_once(folder, monkeypatch, run_lane):
    check_tokenizers(SimpleNamespace(model=folder))
    monkeypatch.setattr(reading, "read_tokens", lambda *_: pytest.fail("it was read again"))
    check_tokenizers(SimpleNamespace(model=folder))
    run_lane("model.import", model=folder)
