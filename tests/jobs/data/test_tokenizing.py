"""From text and chats to rows of token ids."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lalamo import ChatCodec, UserMessage
from random_model import made_up_text
from stock import write_records
from tokenizers import Tokenizer, models, normalizers, processors, trainers

from launcher.lane import LaneError
from launcher_jobs.data.tokenizing import Row, RowReader, text_ids


def tokenize(path, codec, samples, tokens, warn=pytest.fail):
    return [row for _, row in RowReader(path, codec, "", tokens, warn).first(samples)]


def test_text_is_cut_into_the_windows_of_the_whole_file(model, texts):
    ids = model.token_codec.encode_text((texts / "train.txt").read_text())
    assert tokenize(texts / "train.txt", model.token_codec, 3, 10) == [Row(ids[at : at + 10], 1) for at in (0, 10, 20)]
    assert [token for row in tokenize(texts / "train.txt", model.token_codec, 1000, 64) for token in row.ids] == ids


@pytest.fixture(scope="module")
def codecs(model):
    """Byte-level, and one like SentencePiece, which marks the start of the text and splits nothing beforehand."""
    tokenizer = Tokenizer(models.BPE(unk_token="?"))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("_"), normalizers.Replace(" ", "_")])
    tokenizer.train_from_iterator([made_up_text(0, 300)], trainers.BpeTrainer(vocab_size=90, special_tokens=["?"]))
    return model.token_codec, ChatCodec(model.token_codec.config, tokenizer)


@given(st.lists(st.text(max_size=8) | st.just("猫である<|end|>  \n"), min_size=1, max_size=6), st.integers(40, 900))
def test_text_read_in_pieces_gets_the_ids_of_the_whole(codecs, odd, size):
    text = "".join(made_up_text(seed, 20) + odd[seed % len(odd)] for seed in range(24))
    for codec in codecs:
        pieces = (text[at : at + size] for at in range(0, len(text), size))
        assert list(text_ids(pieces, codec)) == codec.encode_text(text)


def test_text_is_read_no_further_than_needed(model):
    pieces = iter([made_up_text(0, 400) + " "] * 100)
    assert len([token for _, token in zip(range(1000), text_ids(pieces, model.token_codec), strict=False)]) == 1000
    assert len(list(pieces)) > 95


def test_a_tokenizer_that_adds_bos_gets_it_in_every_window(model, texts):
    tokenizer = Tokenizer.from_str(model.token_codec.tokenizer.to_str())
    tokenizer.post_processor = processors.TemplateProcessing("<|start|> $A", special_tokens=[("<|start|>", 0)])
    rows = np.array(
        [ids for ids, _ in tokenize(texts / "train.txt", ChatCodec(model.token_codec.config, tokenizer), 3, 10)]
    )
    assert rows[:, 0].tolist() == [0, 0, 0]
    assert rows[:, 1:].ravel().tolist() == model.token_codec.encode_text((texts / "train.txt").read_text())[:27]


TURNS = [{"role": "user", "content": "the river"}, {"role": "assistant", "content": "a bird"}]


def test_chats_use_the_template_with_its_markers_as_single_tokens(model, tmp_path):
    records = {"messages": TURNS}, {"prompt": "the river", "completion": "a bird"}, {"prompt": "the river"}
    rows = tokenize(write_records(tmp_path / "a.jsonl", *records), model.token_codec, 9, 16)
    prompt = model.token_codec.encode_request([UserMessage("the river")])
    assert (prompt[0], prompt[-2:]) == (0, [1, 0])
    answered = Row([*prompt, *model.token_codec.encode_text("a bird"), 1], len(prompt))
    assert rows == [answered, answered, Row(prompt, len(prompt))]


def test_a_long_chat_ends_at_an_earlier_answer_and_a_long_prompt_is_reported(model, tmp_path):
    long, warnings = {"prompt": made_up_text(0, 30)}, []
    path = write_records(tmp_path / "a.jsonl", long, {"messages": TURNS * 9}, {"messages": TURNS * 2})
    first, second = tokenize(path, model.token_codec, 9, 24, warnings.append)
    assert first == second and "1 prompts of" in warnings[0]
    with pytest.raises(LaneError, match="no room for an answer within tokens=24"):
        tokenize(write_records(path, long), model.token_codec, 9, 24)
