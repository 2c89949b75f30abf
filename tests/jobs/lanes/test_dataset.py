import json
import signal

import numpy as np
import pytest
from random_model import made_up_text
from stock import interrupted_at, stock_log_probs, write_records
from workspaces import ROOT

from launcher.lane import Shard
from launcher_jobs.data.dataset import Dataset, shard_paths
from launcher_jobs.data.fingerprints import fingerprint
from launcher_jobs.outputs.provenance import read_seen


def test_every_lane_sees_the_same_ids(run_lane, imported, tmp_path):
    chat = {"prompt": made_up_text(1, 9), "completion": made_up_text(2, 40)}
    settings = {"model": imported, "data": write_records(tmp_path / "a.jsonl", chat), "samples": 1, "tokens": 64}
    (sketch, counts), (dataset, same) = (run_lane(lane, **settings) for lane in ("yaqa.calibrate", "qad.dataset"))
    rows = Dataset(dataset).sequences(range(1))
    assert counts == same and read_seen(sketch).tolist() == read_seen(dataset).tolist() == fingerprint(rows).tolist()
    log_probs = np.take_along_axis(stock_log_probs(imported, rows.tokens), rows.tokens[:, 1:, None], -1)
    expected = np.exp(-log_probs[0, rows.starts[0] - 1 : rows.lengths[0] - 1].mean())
    assert run_lane("eval", original=imported, **settings)[1]["perplexity"] == pytest.approx(expected, rel=1e-4)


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


def test_the_teacher_continues_the_openings_that_are_mixed_in(run_lane, imported, model, texts, tmp_path):
    output, _ = run_lane("qad.dataset", model=imported, data=texts / "train.txt", samples=16, tokens=32, mix_in=0.25)
    rows = Dataset(output).sequences(range(16))
    assert np.bincount(rows.sources).tolist() == [12, 4]
    openings = [
        json.loads(line)["text_to_continue"] for line in (ROOT / "jobs/inputs/openings.jsonl").read_text().splitlines()
    ]
    for row, opening in zip(np.flatnonzero(rows.sources), openings, strict=False):
        assert rows.tokens[row, : rows.starts[row]].tolist() == model.token_codec.encode_text(opening)[:16]
        assert rows.lengths[row] > rows.starts[row]

    # They do not fill the place of data that runs out.
    (short := tmp_path / "short.jsonl").write_text('{"text": "the old river"}\n' * 6)
    warnings = []
    _, metrics = run_lane(
        "qad.dataset", {"warn": warnings.append}, model=imported, data=short, samples=16, tokens=32, mix_in=0.25
    )
    assert metrics["samples"] == 8 and len(warnings) == 1 and "gives 8 sequences, not the 16" in warnings[0]
