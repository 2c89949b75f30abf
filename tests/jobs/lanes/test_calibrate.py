import signal
from collections import Counter

import jax.numpy as jnp
import numpy as np
import pytest
from lalamo.preconditioner import PreconditionerDict
from stock import assert_close, interrupted_at, write_records

from launcher.lane import LaneError, Shard
from launcher_jobs.model.layers import linear_layers
from launcher_jobs.sketch.calibrator import Calibrator
from launcher_jobs.sketch.store import load_sketch


def test_lalamo_reads_the_sketch(sketch, model):
    restored = PreconditionerDict.restore(sketch / "sketch")
    assert set(restored) == set(PreconditionerDict.init_for_model(model))
    table = restored[".decoder", ".embedding", ".embedding"]
    assert table.input_block is None and len(table.output_block) == 64
    for path, matrix in linear_layers(model.decoder).items():
        factors = restored[".decoder", *path]
        assert (len(factors.output_block), len(factors.input_block)) == matrix.shape
        assert float(jnp.trace(factors.input_block)) == pytest.approx(float(jnp.trace(factors.output_block)), rel=1e-4)


@pytest.mark.parametrize("prompts", [False, True])
def test_merged_shards_equal_one_pass(run_lane, imported, texts, prompts):
    data = "builtin:prompts" if prompts else texts / "train.txt"
    settings = {"model": imported, "data": data, "samples": 7, "tokens": 64}
    whole, counts = run_lane("yaqa.calibrate", **settings)
    shards = [run_lane("yaqa.calibrate", {"shard": Shard(index, 2)}, **settings)[0] for index in range(2)]
    merged, merged_counts = run_lane("yaqa.calibrate", merge=shards, **settings)
    assert merged_counts == counts and counts["samples"] == 7
    assert_close(load_sketch(merged / "sketch"), load_sketch(whole / "sketch"))
    np.testing.assert_array_equal(np.load(merged / "seen.npy"), np.load(whole / "seen.npy"))


@pytest.mark.parametrize("kind", ["balanced", "b", "a", "ldlq"])
def test_layer_groups_and_interruptions_change_nothing(run_lane, imported, texts, tmp_path, kind):
    settings = {"model": imported, "data": texts / "train.txt", "samples": 12, "tokens": 32, "sketch": kind}
    whole, _ = run_lane("yaqa.calibrate", **settings)
    settings["layer_groups"], steps = 2, 9 if kind == "a" else 3
    with pytest.raises(SystemExit):
        killed = {"output": tmp_path, "progress": interrupted_at(2, "calibrating")}
        run_lane("yaqa.calibrate", killed, **settings, checkpoint_seconds=0)
    shown = []

    def progress(label, done, total):
        shown.append(done)
        if shown.count(steps + 2) == 1 and done == steps + 2:
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit):
        run_lane("yaqa.calibrate", {"output": tmp_path, "progress": progress}, **settings)
    run_lane("yaqa.calibrate", {"output": tmp_path, "progress": progress}, **settings)
    # Each attempt, and each group, first shows where it starts.
    assert shown == [*range(1, steps + 1), steps, steps + 1, steps + 2, *range(steps + 2, 2 * steps + 1)]
    assert_close(load_sketch(tmp_path / "sketch"), load_sketch(whole / "sketch"))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["provenance.json", "seen.npy", "sketch"]


@pytest.mark.parametrize("kind", ["b", "a"])
def test_other_batches_and_groups_repeat_no_work(run_lane, imported, texts, tmp_path, monkeypatch, kind):
    settings = {"model": imported, "data": texts / "train.txt", "samples": 12, "tokens": 32, "sketch": kind}
    whole, _ = run_lane("yaqa.calibrate", **settings)
    added, add, batches_left = Counter(), Calibrator.add, 0

    def counting(self, kind, batch, samples, rows):
        nonlocal batches_left
        add(self, kind, batch, samples, rows)
        added.update((layer, sample) for layer in self._layers for sample in samples)
        if (batches_left := batches_left - 1) == 0:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Calibrator, "add", counting)
    for batch_size, layer_groups in [(2, 1), (4, 2), (2, 1), (4, 1)]:
        batches_left = 1 if kind == "b" else 3
        with pytest.raises(SystemExit):
            run_lane(
                "yaqa.calibrate", {"output": tmp_path}, **settings, batch_size=batch_size, layer_groups=layer_groups
            )
    run_lane("yaqa.calibrate", {"output": tmp_path}, **settings)
    assert set(added.values()) == {3 if kind == "a" else 1}
    assert_close(load_sketch(tmp_path / "sketch"), load_sketch(whole / "sketch"))


def test_answers_are_not_written_twice(run_lane, imported, tmp_path):
    settings, labels = {"model": imported, "samples": 4, "tokens": 64}, set()
    with pytest.raises(SystemExit):
        run_lane("yaqa.calibrate", {"output": tmp_path, "progress": interrupted_at(0, "calibrating")}, **settings)
    _, counts = run_lane(
        "yaqa.calibrate", {"output": tmp_path, "progress": lambda label, *_: labels.add(label)}, **settings
    )
    assert labels == {"calibrating"} and counts == run_lane("yaqa.calibrate", **settings)[1]


def test_ragged_rows_all_count_and_padding_changes_nothing(run_lane, imported, tmp_path):
    data = write_records(tmp_path / "a.jsonl", {"text": " the" * 423}, {"text": " a river" * 18})
    (tight, counts), (loose, same) = (
        run_lane("yaqa.calibrate", model=imported, data=data, samples=2, tokens=tokens, batch_size=size)
        for tokens, size in ((423, 1), (500, 2))
    )
    assert counts == same == {"samples": 2, "tokens": 459}
    assert_close(load_sketch(loose / "sketch"), load_sketch(tight / "sketch"))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("short.txt", "the river\nthe town\nthe bird\n", "has 28 bytes, too few for 128 sequences"),
        ("short.jsonl", '{"text": "the river"}\n' * 3, "gives 3 sequences of up to 256 tokens, not 128"),
    ],
)
def test_too_little_text_is_refused_before_any_compute(run_lane, imported, tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(LaneError, match=message):
        run_lane("yaqa.calibrate", {"progress": pytest.fail}, model=imported, data=tmp_path / name)


def test_one_repeated_token_still_quantizes(run_lane, imported, texts, tmp_path):
    (tmp_path / "same.txt").write_text(" the" * 8)
    sketch, _ = run_lane("yaqa.calibrate", model=imported, data=tmp_path / "same.txt", samples=1, tokens=8)
    warnings = []
    quantized, _ = run_lane("quantize", {"warn": warnings.append}, model=imported, sketch=sketch, damping=0.0)
    assert "needed damping" in warnings[0]
    assert np.isfinite(
        run_lane("eval", model=quantized, original=imported, data=texts / "test.txt", samples=4, tokens=32)[1]["kl"]
    )
