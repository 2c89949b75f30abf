"""Every lane gives the same result on 2, 4 and 8 CPU devices as on one."""

import json
from pathlib import Path

import lalamo  # noqa: F401 (it has to come before jax)
import numpy as np
import pytest
from random_model import made_up_text
from stock import assert_close, weights, write_records
from workspaces import ROOT, Workspace

from launcher_jobs.data.dataset import Dataset
from launcher_jobs.sketch.store import load_sketch

# Sums in float32 come in another order.
SUMS = 1e-4
# Adam's first updates magnify those last digits.
UPDATES = 1e-3
# Where they decide how a weight is rounded, the model is another one that is as good.
ROUNDING = 0.05


@pytest.fixture(scope="module")
def run_on(tmp_path_factory, tiny_folder):
    with Workspace(tmp_path_factory.mktemp("devices")) as workspace:
        for seed, name in enumerate(("train.txt", "test.txt"), start=1):
            workspace.write(name, made_up_text(seed, 3000))
        write_records(workspace.path / "prompts.jsonl", *({"prompt": made_up_text(n, 2 + n)} for n in range(12)))

        def run(count, *reference):
            command = ["python", ROOT / "tests/support/every_lane.py", tiny_folder, workspace.path, *reference]
            resources = {"gpu": f"t4:{count}", "cpu_fallback": True}
            spec = {"resources": resources, "steps": {"lanes": {"command": list(map(str, command))}}}
            (task,) = workspace.json("run", workspace.write("spec.yaml", json.dumps(spec)))["tasks"]
            assert metrics(Path(task["output"]), "devices") == count
            return Path(task["output"])

        yield run


@pytest.fixture(scope="module")
def one(run_on):
    return run_on(1)


@pytest.fixture(scope="module", params=[2, 4, 8])
def several(run_on, one, request):
    return run_on(request.param, one)


def metrics(output, step):
    return json.loads((output / "lanes.json").read_text())[step]


@pytest.mark.parametrize("step", ["calibrate", "yaqa"])
def test_the_sketch(one, several, step):
    assert_close(*(load_sketch(output / step / "sketch") for output in (several, one)))


def test_rounding(one, several):
    assert weights(several / "quantize") == weights(one / "quantize")


def test_rounding_while_sketching(one, several):
    assert metrics(several, "eval_yaqa")["kl"] == pytest.approx(metrics(one, "eval_yaqa")["kl"], rel=ROUNDING)


@pytest.mark.parametrize("step", ["dataset", "rollouts"])
def test_the_tokens_and_their_targets(one, several, step):
    actual, expected = Dataset(several / step), Dataset(one / step)
    assert len(actual) == len(expected) >= 12
    rows = range(len(expected))
    np.testing.assert_equal(vars(actual.sequences(rows)), vars(sequences := expected.sequences(rows)))
    has_target = np.arange(sequences.tokens.shape[1]) < sequences.lengths[:, None] - 1
    np.testing.assert_allclose(*(each.targets(rows).top_log_probs[has_target] for each in (actual, expected)), SUMS)


def test_the_refit(one, several):
    actual, expected = metrics(several, "refit"), metrics(one, "refit")
    assert actual["start_kl"] == pytest.approx(expected["start_kl"], rel=SUMS)
    assert actual["refit_kl"] == pytest.approx(expected["refit_kl"], rel=ROUNDING)
    assert expected["refit_kl"] != pytest.approx(expected["start_kl"], rel=2 * ROUNDING)


def test_training(one, several):
    assert metrics(several, "train") == pytest.approx(metrics(one, "train"), rel=UPDATES)


def test_evaluation(one, several):
    actual, expected = metrics(several, "eval"), metrics(one, "eval")
    assert actual.pop("activations") == expected.pop("activations") == "float32"
    assert actual == pytest.approx(expected, rel=SUMS)
