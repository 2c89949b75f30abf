import json
import signal
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lalamo import ChatCodec, UserMessage
from random_model import made_up_text
from stock import interrupted_at, stock_log_probs, write_records
from tokenizers import Tokenizer, models, normalizers, processors, trainers

from launcher.lane import LaneError, Shard
from launcher_jobs.core import provenance
from launcher_jobs.core.dataset_store import Dataset, shard_paths
from launcher_jobs.core.provenance import fingerprint, overlapping_rows, read_seen, write_seen
from launcher_jobs.core.sequences import Sequences
from launcher_jobs.core.tokenizing import Row, Rows, text_ids
from launcher_jobs.inputs.data import check_data
from launcher_jobs.inputs.text import Chat, Turn, read_records


def tokenize(path, codec, samples, tokens, warn=pytest.fail):
    return [row for _, row in Rows(path, codec, "", tokens, warn).first(samples)]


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


def test_every_lane_sees_the_same_ids(run_lane, imported, tmp_path):
    chat = {"prompt": made_up_text(1, 9), "completion": made_up_text(2, 40)}
    settings = {"model": imported, "data": write_records(tmp_path / "a.jsonl", chat), "samples": 1, "tokens": 64}
    (sketch, counts), (dataset, same) = (run_lane(lane, **settings) for lane in ("yaqa.calibrate", "qad.dataset"))
    rows = Dataset(dataset).sequences(range(1))
    assert counts == same and read_seen(sketch).tolist() == read_seen(dataset).tolist() == fingerprint(rows).tolist()
    log_probs = np.take_along_axis(stock_log_probs(imported, rows.tokens), rows.tokens[:, 1:, None], -1)
    expected = np.exp(-log_probs[0, rows.starts[0] - 1 : rows.lengths[0] - 1].mean())
    assert run_lane("eval", original=imported, **settings)[1]["perplexity"] == pytest.approx(expected, rel=1e-4)


@given(
    st.lists(st.text(min_size=1), min_size=1, max_size=4),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
)
def test_records_read_the_same_however_the_file_was_saved(tmp_path_factory, prompts, encoding, ending):
    path = tmp_path_factory.mktemp("records") / "a.JSONL"
    path.write_bytes(
        ending.join(json.dumps({"prompt": prompt}, ensure_ascii=False) for prompt in prompts).encode(encoding)
    )
    assert list(read_records(path)) == [Chat((Turn("user", prompt),), None) for prompt in prompts]


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.txt", b" \n", "is empty"),
        ("a.jsonl", b"", "is empty"),
        ("a.txt", "café".encode("latin-1"), "Save it as UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": ', "line 3 is not JSON"),
        ("a.jsonl", b'{"txet": "a"}', "line 1 must be .* It has txet"),
        ("a.jsonl.gz", b"\x1f\x8b\x08", "not a whole gzip file"),
        ("a.parquet", b"PAR1 and no more", "not a whole Parquet file"),
        ("a.jsonl", b'{"messages": [{"role": "robot", "content": "a"}]}', 'needs a "role"'),
    ],
)
def test_unusable_files_are_refused_before_the_run(tmp_path, name, contents, message):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(LaneError, match=message) as caught:
        check_data(tmp_path / name, "data", 8)
    assert name in str(caught.value) and caught.value.key == "data"


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    records = [{"prompt": made_up_text(seed, 2 + seed)} for seed in range(3)]
    return write_records(tmp_path_factory.mktemp("prompts") / "prompts.jsonl", *records)


@pytest.mark.parametrize("source", ["prompts", "text"])
def test_the_targets_are_the_teachers(run_lane, imported, prompts, texts, source):
    data = prompts if source == "prompts" else texts / "train.txt"
    output, counts = run_lane("qad.dataset", model=imported, data=data, samples=5, tokens=24, top_k=8, batch_size=4)
    dataset = Dataset(output)
    rows, targets = dataset.sequences(range(5)), dataset.targets(range(5))
    assert counts == {"samples": 5, "tokens": rows.lengths.sum()}
    assert json.loads((output / "provenance.json").read_text())["sources"][0]["lane"] == "model.import"
    log_probs = stock_log_probs(imported, rows.tokens)
    for row, length in enumerate(rows.lengths - 1):
        best = -np.sort(-log_probs[row, :length])
        np.testing.assert_allclose(targets.top_log_probs[row, :length], best[:, :8], atol=1e-4)
        np.testing.assert_allclose(
            np.take_along_axis(log_probs[row], targets.top_ids[row, :-1], -1)[:length], best[:, :8], atol=1e-4
        )
        np.testing.assert_allclose(targets.tail_mass[row, :length], np.exp(best[:, 8:]).sum(-1), atol=1e-4)


def test_rollouts_are_sampled_from_the_teacher_and_stop_at_its_end_token(run_lane, imported, prompts):
    greedy = Dataset(
        run_lane("qad.dataset", model=imported, data=prompts, samples=4, tokens=24, top_k=8, temperature=0.0)[0]
    )
    rows, targets = greedy.sequences(range(4)), greedy.targets(range(4))
    for row, (start, length) in enumerate(zip(rows.starts, rows.lengths, strict=True)):
        assert length > start
        assert rows.tokens[row, start:length].tolist() == targets.top_ids[row, start - 1 : length - 1, 0].tolist()
    sampled = Dataset(
        run_lane("qad.dataset", model=imported, data=prompts, samples=32, tokens=64, top_k=384, temperature=50.0)[0]
    )
    rows = sampled.sequences(range(32))
    assert rows.tokens[0].tolist() != rows.tokens[3].tolist()
    assert (rows.lengths < 64).any()
    for tokens, start, length in zip(rows.tokens, rows.starts, rows.lengths, strict=True):
        assert 1 not in tokens[start : length - 1] and (length == 64 or tokens[length - 1] == 1)


def test_merged_shards_equal_one_pass(run_lane, imported, prompts):
    settings = {"model": imported, "data": prompts, "samples": 8, "tokens": 24, "top_k": 8, "batch_size": 4}
    whole, counts = run_lane("qad.dataset", **settings)
    shards = [run_lane("qad.dataset", {"shard": Shard(index, 2)}, **settings)[0] for index in range(2)]
    merged, merged_counts = run_lane("qad.dataset", merge=shards, **settings)
    assert merged_counts == counts
    np.testing.assert_array_equal(Dataset(merged).sequences(range(8)).tokens, Dataset(whole).sequences(range(8)).tokens)


def test_short_text_is_used_and_reported(run_lane, imported, tmp_path):
    path = write_records(tmp_path / "a.jsonl", {"text": " the" * 30}, {"text": ""}, {"text": " a" * 5})
    warnings = []
    _, counts = run_lane("qad.dataset", {"warn": warnings.append}, model=imported, data=path, tokens=24)
    assert counts == {"samples": 3, "tokens": 35}
    assert "gives 3 sequences, not the 128" in warnings[0]


@pytest.mark.parametrize("how", ["killed in the third", "told to stop in the second"])
def test_a_data_set_goes_on_from_its_last_shard(run_lane, imported, texts, dataset, tmp_path, how):
    def told(_, done, __):
        if done == 32:
            signal.raise_signal(signal.SIGTERM)

    progress = told if how.startswith("told") else interrupted_at(64, "running the teacher")
    settings = {"model": imported, "data": texts / "train.txt", "samples": 48, "tokens": 32, "batch_size": 16}
    with pytest.raises(SystemExit):
        run_lane("qad.dataset", {"output": tmp_path, "progress": progress}, **settings)
    totals = []
    run_lane("qad.dataset", {"output": tmp_path, "progress": lambda _, __, total: totals.append(total)}, **settings)
    assert totals == [32]
    assert [path.read_bytes() for path in shard_paths(tmp_path)] == [path.read_bytes() for path in shard_paths(dataset)]


@given(st.lists(st.lists(st.integers(0, 2**64 - 1) | st.sampled_from([0, 2**63]), max_size=30), max_size=4))
def test_fingerprints_are_merged_in_bounded_memory(tmp_path_factory, parts):
    folder = tmp_path_factory.mktemp("seen")
    with mock.patch.object(provenance, "_HASHES_IN_MEMORY", 8):
        write_seen(folder, (np.array(part, np.uint64) for part in parts))
    assert read_seen(folder).tolist() == sorted({value for part in parts for value in part})


def windows(tokens, start=1):
    rows = np.reshape(tokens, (-1, 64)).astype(np.int32)
    return Sequences(rows, np.full(len(rows), 64), np.full(len(rows), start), None)


@given(st.integers(0, 63))
def test_overlap_is_found_wherever_the_text_was_cut(offset):
    text = np.random.default_rng(0).integers(0, 1000, 1280)
    seen = fingerprint(windows(text[:640]))
    assert overlapping_rows(windows(text[offset : offset + 256]), seen)
    assert not overlapping_rows(windows(text[640 + offset : 896 + offset]), seen)


def test_a_shared_template_is_no_overlap_and_a_shared_prompt_is():
    chats = np.random.default_rng(0).integers(0, 1000, (3, 64))
    chats[:, :30] = 7
    chats[2, :36] = chats[0, :36]
    assert overlapping_rows(windows(chats[1:], start=36), fingerprint(windows(chats[0], start=36))) == [1]
