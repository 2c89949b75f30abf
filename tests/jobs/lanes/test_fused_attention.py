"""Every lane's programs can be traced through cuDNN's attention, which only a real card can compile."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

from data_files import write_lines


def test_every_lane_traces_through_cudnn(imported, quantized, sketch, dataset, texts, tmp_path):
    text = {"model": imported, "data": texts / "train.txt", "samples": 4, "tokens": 16}
    prompts = write_lines(tmp_path / "prompts.jsonl", *({"prompt": f"question {row}"} for row in range(4)))
    lanes = {
        # The blocks are narrower than the attention's projection, whose gradients come straight from cuDNN.
        "yaqa.quantize": text | {"output_block": 64},
        "yaqa.calibrate": text | {"output_block": 64, "sketch": "a"},
        "qad.dataset": text | {"data": prompts},
        "qad.train": {"model": quantized, "original": imported, "sketch": sketch, "data": dataset, "steps": 1},
        "eval": text | {"model": quantized, "original": imported, "data": texts / "test.txt"},
    }
    arguments = [f"{name}={json.dumps(given, default=str)}" for name, given in lanes.items()]
    command = [sys.executable, find_spec("cudnn_tracing").origin, *arguments]
    programs = json.loads(subprocess.check_output(command, env=os.environ | {"JAX_NUM_CPU_DEVICES": "1"}))
    assert list(programs) == list(lanes) and all(programs.values()), programs
