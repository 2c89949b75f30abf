"""The `eval` lane."""

import json
import math
import re
from collections import Counter

import jax
import numpy as np
import pytest
from data_files import write_lines
from random_model import TINY, made_up_text, write_random_model
from stock import stock_log_probs, weights

from launcher.child.compiling_ahead import CompilerPool
from launcher.child.ladder import LadderSearch
from launcher.child.rehearsal import MeasuringRehearsal
from launcher.lane import Context, LaneError
from launcher.plugins import load_lane
from launcher_jobs.lanes.evaluate import run
from launcher_jobs.model.loading import load_model
from launcher_jobs.model.scoring import compare
from launcher_jobs.runtime.mesh import device_sharding


@pytest.mark.parametrize("tied", [True, False])
def test_the_scores_are_those_of_stock_lalamos_forward_pass(run_lane, texts, tmp_path, tied):
    original, _ = run_lane("model.import", model=write_random_model(tmp_path / "hf", **TINY, tied=tied))
    quantized, _ = run_lane("quantize", model=original)
    # More tokens than one chunk of logits, and a last batch that is not full.
    _, metrics = run_lane("eval", model=quantized, original=original, data=texts / "test.txt", samples=5, tokens=201)

    codec = load_model(original).token_codec
    tokens = np.reshape(codec.encode_text((texts / "test.txt").read_text())[:1005], (5, 201))
    expected, actual = stock_log_probs(original, tokens), stock_log_probs(quantized, tokens)
    nats = -np.take_along_axis(actual, tokens[:, 1:, None], -1)
    text_bytes = sum(len(codec.decode_tokens(row[1:].tolist()).encode()) for row in tokens)
    assert metrics["tokens"] == 1000
    divergences = (np.exp(expected) * (expected - actual)).sum(-1)
    assert metrics["kl"] == pytest.approx(divergences.mean(), rel=1e-3)
    assert metrics["kl_se"] == pytest.approx(divergences.mean(1).std(ddof=1) / math.sqrt(5), rel=1e-2)
    assert [metrics["kl_median"], metrics["kl_p99"]] == pytest.approx(np.percentile(divergences, [50, 99]), rel=1e-2)
    loss_error = nats.mean((1, 2)).std(ddof=1) / math.sqrt(5)
    assert metrics["perplexity_se"] == pytest.approx(metrics["perplexity"] * loss_error, rel=1e-2)
    assert metrics["perplexity"] == pytest.approx(math.exp(nats.mean()), rel=1e-4)
    assert metrics["bits_per_byte"] == pytest.approx(nats.sum() / math.log(2) / text_bytes, rel=1e-4)
    assert metrics["top1_agreement"] == pytest.approx((expected.argmax(-1) == actual.argmax(-1)).mean(), abs=2e-3)
    assert metrics["size_mib"] == len(weights(quantized)) / 2**20 < len(weights(original)) / 2**20


@pytest.mark.parametrize("data", ["text", "prompts"])
def test_streamed_models_score_as_resident_ones(run_lane, imported, quantized, texts, tmp_path, monkeypatch, data):
    prompts = write_lines(tmp_path / "prompts.jsonl", *({"prompt": made_up_text(row, 3)} for row in range(7)))
    given = {"data": texts / "test.txt" if data == "text" else prompts, "samples": 7, "tokens": 16, "batch_size": 2}
    _, resident = run_lane("eval", model=quantized, original=imported, **given)
    passes = []
    monkeypatch.setattr(run, "compare", lambda *arguments: passes.append(arguments[:2]) or compare(*arguments))
    # Room for one of the two models, and for the hidden states of three batches or more.
    _, streamed = run_lane("eval", {"memory_bytes": 500_000}, model=quantized, original=imported, **given)
    assert 1 <= len(passes) <= 2 and not any(network.is_resident for network in passes[0])
    assert streamed == {
        name: each if isinstance(each, str) else pytest.approx(each, rel=1e-5) for name, each in resident.items()
    }


@pytest.mark.parametrize("devices", [1, 2])
def test_the_few_programs_are_all_compiled_ahead(run_lane, imported, texts, tmp_path, monkeypatch, caplog, devices):
    rounded, _ = run_lane("quantize", model=imported, method="rtn")
    used, parallel = jax.devices()[:devices], "data" if devices > 1 else "replicated"
    monkeypatch.setattr(jax, "devices", lambda *_: used)
    # The last batch is not full.
    given = {"model": rounded, "original": imported, "data": texts / "test.txt", "samples": 10, "tokens": 24}
    lane, pool, context = load_lane("eval"), CompilerPool(), Context(output=tmp_path, parallel=parallel)
    settings = lane.prepare(lane.settings(**given))
    search = LadderSearch(lane=lane, settings=settings, context=context, devices=jax.devices, pool=pool)

    def compiled():
        names = Counter(re.findall(r"Finished XLA compilation of jit\((\w+)\)", caplog.text))
        caplog.clear()
        return names

    jax.clear_caches()
    # Unlike `jax.log_compiles`, this holds for the pool's threads too.
    with caplog.at_level("DEBUG", "jax._src.dispatch"), jax.set_mesh(None):
        with jax.set_mesh(device_sharding(parallel).mesh if devices > 1 else None):
            search.start_compiling({})
        pool.close(finishes=True)
        ahead = compiled()
        run_lane("eval", {"parallel": parallel}, **given)
        later = compiled()
    # One for each shape of matrix in a layer. The last norm is a block too.
    assert ahead == {"dequantize": 4, "embed_tokens": 1, "run_block": 2, "hidden_state_error": 1, "token_scores": 1}
    assert not later


def test_each_device_does_its_share_of_the_arithmetic(imported, texts, tmp_path):
    def flops(parallel):
        lane, programs = load_lane("eval"), {}
        context = Context(output=tmp_path, parallel=parallel)
        options = {"compiles": False, "has_devices": False, "on_traced": programs.setdefault}
        settings = lane.settings(model=imported, original=imported, data=texts / "test.txt", tokens=24)
        with jax.set_mesh(device_sharding(parallel).mesh):
            lane.rehearse(lane.prepare(settings), MeasuringRehearsal(context, jax.devices, lambda _: None, **options))
            return sum(traced.lower().compile().cost_analysis()["flops"] for traced in programs.values())

    assert flops("data") == pytest.approx(flops("replicated") / 2, rel=0.05)


def test_each_source_has_the_figures_that_it_has_alone(run_lane, imported, quantized, texts, tmp_path):
    chats = write_lines(
        tmp_path / "chats.jsonl", *({"prompt": "why", "completion": made_up_text(row, 4)} for row in range(50, 54))
    )
    given = {"model": quantized, "original": imported, "tokens": 32}
    output, _ = run_lane("eval", **given, data=(texts / "test.txt", chats), samples=8)
    for figures, source in zip(
        json.loads((output / "sources.json").read_text()), (texts / "test.txt", chats), strict=True
    ):
        _, alone = run_lane("eval", **given, data=source, samples=4)
        assert figures.pop("source") == str(source) and figures["samples"] == 4
        assert figures == pytest.approx({name: alone[name] for name in figures}, rel=1e-3)


def test_with_no_original_there_is_perplexity_alone(run_lane, imported, quantized, texts):
    given = {"model": quantized, "data": texts / "test.txt", "tokens": 32}
    alone, compared = run_lane("eval", **given)[1], run_lane("eval", **given, original=imported)[1]
    assert alone.pop("activations") == compared.pop("activations")
    assert alone == pytest.approx({name: compared[name] for name in alone}, rel=1e-5)
    assert set(compared) - set(alone) == {"kl", "kl_se", "kl_median", "kl_p99", "original_perplexity", "top1_agreement"}
    with pytest.raises(LaneError, match="prompts with no answers"):
        run_lane("eval", model=quantized, data="builtin:prompts")


def test_the_answers_are_each_models_first_choices(run_lane, imported, quantized, model, texts):
    output, _ = run_lane("eval", model=quantized, original=imported, data=texts / "test.txt", tokens=8, answers=2)
    answers, decode = json.loads((output / "answers.json").read_text()), model.token_codec.tokenizer.decode
    rows = np.reshape(model.token_codec.encode_text((texts / "test.txt").read_text())[:16], (2, 8))
    assert [each["prompt"] for each in answers] == [decode(row[:4].tolist()).strip() for row in rows]
    for name, folder in (("original", imported), ("model", quantized)):
        for position in range(4, 8):
            rows[:, position] = stock_log_probs(folder, rows)[:, position - 1].argmax(-1)
        assert [each[name] for each in answers] == [decode(row[4:].tolist()) for row in rows]


def test_only_answers_are_scored(run_lane, imported, model, tmp_path):
    (tmp_path / "chat.jsonl").write_text(json.dumps({"prompt": "the old river", "completion": "a red bird"}))
    _, metrics = run_lane("eval", model=imported, original=imported, data=tmp_path / "chat.jsonl")
    assert (metrics["kl"], metrics["top1_agreement"]) == (0, 1)
    assert metrics["tokens"] == len(model.token_codec.encode_text("a red bird<|end|>"))


def test_text_that_was_calibrated_or_trained_on_is_refused(run_lane, imported, quantized, dataset, texts, tmp_path):
    (tmp_path / "shifted.txt").write_text("ten birds " + (texts / "train.txt").read_text())
    trained, _ = run_lane("qad.train", model=run_lane("quantize", model=imported)[0], data=dataset, steps=1)
    for output in (quantized, trained):
        with pytest.raises(LaneError, match="overlap the text"):
            run_lane("eval", model=output / "model", original=imported, data=tmp_path / "shifted.txt", tokens=50)


def test_a_canned_answer_and_one_shared_prompt_are_left_out(run_lane, imported, tmp_path):
    def chat(seed, answer=None):
        return {"prompt": made_up_text(seed, 5), "completion": answer or made_up_text(seed + 100, 50)}

    canned, warnings = made_up_text(0, 50), []
    train = write_lines(tmp_path / "train.jsonl", chat(1, canned), chat(2))
    sketch, _ = run_lane("yaqa.calibrate", model=imported, data=train, samples=2, tokens=128)
    models = {"model": run_lane("quantize", model=imported, sketch=sketch)[0], "original": imported, "tokens": 128}
    test = write_lines(tmp_path / "test.jsonl", chat(3, canned), chat(4), chat(5, canned), chat(2), chat(6))
    _, metrics = run_lane("eval", {"warn": warnings.append}, **models, data=test, held_out_from=train)
    _, clean = run_lane("eval", **models, data=write_lines(test, chat(4), chat(6)))
    close = {name: value if isinstance(value, str) else pytest.approx(value, rel=1e-4) for name, value in clean.items()}
    assert metrics == close | {"left_out": 3} and "3 of the 5 sequences" in warnings[0]


def test_repeated_prompts_are_refused_by_plan_if_an_earlier_step_reads_them(workspace, imported):
    prompts = [{"prompt": f"question {row}"} for row in range(8)]
    write_lines(workspace.path / "train.jsonl", *prompts)
    write_lines(workspace.path / "test.jsonl", *prompts[4:], {"prompt": "new"})
    model = str(imported)
    steps = {
        "sketch": {"lane": "yaqa.calibrate", "with": {"model": model, "data": "train.jsonl", "samples": 8}},
        "round": {"lane": "quantize", "with": {"model": model, "sketch": "${output:sketch}"}},
        "score": {"lane": "eval", "with": {"model": "${output:round}", "original": model, "data": "test.jsonl"}},
    }
    workspace.write("spec.yaml", json.dumps({"steps": steps}))
    assert "4 of the first 5 prompts" in workspace.launch("plan", "spec.yaml", status=2).stderr
    workspace.launch("plan", "spec.yaml", "steps.sketch.with.samples=4")
