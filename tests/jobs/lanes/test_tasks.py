"""The `eval.tasks` lane, with the real lm-evaluation-harness on small local tasks, against lalamo's own forward pass."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
from data_files import write_lines
from environments import harness
from random_model import made_up_text
from stock import stock_log_probs

pytestmark = pytest.mark.slow

WIDTH = 64


def write_task(folder, name, rows, **config):
    write_lines(folder / f"{name}.jsonl", *rows)
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": f"{name}.jsonl"}}, "test_split": "test"}
    (folder / f"{name}.yaml").write_text(json.dumps({"task": name, **data, **config}))


def test_the_three_kinds_of_request(workspace, quantized, model):
    encode, decode = model.token_codec.encode_text, model.token_codec.tokenizer.decode

    def log_probs(ids):
        return stock_log_probs(quantized, np.array([ids + [0] * (WIDTH - len(ids))]))[0]

    def likelihood(ids, start):
        return log_probs(ids)[np.arange(start - 1, len(ids) - 1), ids[start:]].sum()

    def greedy(text):
        ids = encode(text)
        for _ in range(3):
            ids.append(int(log_probs(ids)[len(ids) - 1].argmax()))
        return decode(ids[-3:]).partition("\n")[0]

    questions, choices = [made_up_text(seed, 2 + seed).strip() for seed in range(8)], made_up_text(9, 4).split()
    best = [
        int(np.argmax([likelihood(encode(f"{each} {word}"), len(encode(each))) for word in choices]))
        for each in questions
    ]
    (folder := workspace.path / "tasks").mkdir()
    # The last two questions of each task have a target that the model does not give.
    rows = [
        {"question": each, "label": (label + (row > 5)) % len(choices)}
        for row, (each, label) in enumerate(zip(questions, best, strict=True))
    ]
    asked = {"doc_to_text": "question", "doc_to_target": "label"}
    write_task(
        folder,
        "choose",
        rows,
        output_type="multiple_choice",
        doc_to_choice=choices,
        metric_list=[{"metric": "acc"}],
        **asked,
    )
    rows = [{"question": each, "label": greedy(each) + "!" * (row > 5)} for row, each in enumerate(questions)]
    generating = {"generation_kwargs": {"until": ["\n"], "max_gen_toks": 3}, "metric_list": [{"metric": "exact_match"}]}
    write_task(folder, "write", rows, output_type="generate_until", **generating, **asked)
    reading = {"doc_to_text": "", "doc_to_target": "question", "metric_list": [{"metric": "bits_per_byte"}]}
    write_task(folder, "read", rows, output_type="loglikelihood_rolling", **reading)

    settings = {"model": str(quantized), "tasks": ["choose", "write", "read"], "task_folder": "tasks", "batch_size": 3}
    workspace.write(
        "spec.yaml",
        json.dumps({"resources": {"cpu_fallback": True}, "steps": {"tasks": {"lane": "eval.tasks", "with": settings}}}),
    )
    assert "[lm-eval]" in workspace.launch("plan", "spec.yaml", "--gpu", "t4", status=3).stderr
    workspace.env |= {"PYTHONPATH": str(harness()), "HF_HUB_OFFLINE": "1", "HF_HOME": str(workspace.path / "hub")}
    refusal = workspace.launch("plan", "spec.yaml", "steps.tasks.with.tasks=[chose]", status=2).stderr
    assert 'there is no task "chose". Did you mean "choose"?' in refusal

    (task,) = workspace.json("run", "spec.yaml", "--gpu", "t4")["tasks"]
    assert task["metrics"]["choose.acc"] == task["metrics"]["write.exact_match"] == 0.75
    assert task["metrics"]["choose.acc_stderr"] == pytest.approx(math.sqrt(0.75 * 0.25 / 7))
    stop = model.config.generation_config.stop_token_ids[0]
    nats = -sum(likelihood([stop, *encode(each)], 1) for each in questions)
    expected = nats / math.log(2) / sum(len(each.encode()) for each in questions)
    assert task["metrics"]["read.bits_per_byte"] == pytest.approx(expected, rel=1e-3)
    assert set(json.loads(Path(task["output"], "results.json").read_text())["results"]) == {"choose", "write", "read"}
