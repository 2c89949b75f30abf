"""One rehearsal for cards.py. It prints the peak memory, and the FLOPs, bytes and cards of each compiled program."""

import json
import math
import re
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import lalamo  # noqa: F401 (it has to come before jax)

# isort: split
import jax
from jaxlib import _jax

from launcher.base.files import read_json
from launcher.child.checker import check
from launcher.protocol import CheckCall

# In HLO text: an instruction's name and the shape of its first result, and a matrix product that cuBLAS computes.
_SHAPE = re.compile(r"(%\S+) = \(?\w+\[([\d,]*)\]")
_CUBLAS = re.compile(
    r'(%\S+) = .* custom-call\((%[^,]+),.*custom_call_target="__cublas.*"lhs_contracting_dimensions":(\[.*?\])'
)


def flops_of(compiled: jax.stages.Compiled) -> float:
    """On one card. A program for an absent card has no cost analysis, so the CPU client's is applied to its final HLO.

    That one does not know cuBLAS's calls, which are counted from their shapes.
    """
    (module,) = compiled.runtime_executable().hlo_modules()
    flops = max(_jax.hlo_module_cost_analysis(jax.devices("cpu")[0].client, module).get("flops", 0), 0)
    text = compiled.as_text()
    shapes = {name: json.loads(f"[{sizes}]") for name, sizes in _SHAPE.findall(text)}
    for result, left, contracted in _CUBLAS.findall(text):
        flops += 2 * math.prod(shapes[result]) * math.prod(shapes[left][int(axis)] for axis in json.loads(contracted))
    return flops


def bytes_of(compiled: jax.stages.Compiled) -> int:
    """On one card: the arguments, the results that do not take their place, and the scratch memory."""
    memory = compiled.memory_analysis()
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + results + memory.temp_size_in_bytes


def main(call: Path) -> None:
    programs, compile_program = [], jax.stages.Lowered.compile

    def compile_and_count(lowered: jax.stages.Lowered, *arguments: Any, **options: Any) -> jax.stages.Compiled:
        compiled = compile_program(lowered, *arguments, **options)
        name = lowered.compiler_ir().operation.attributes["sym_name"].value.removeprefix("jit_")
        cards = max(sharding.num_devices for sharding in jax.tree.leaves(compiled.output_shardings))
        programs.append((name, flops_of(compiled), bytes_of(compiled), cards))
        return compiled

    with mock.patch.object(jax.stages.Lowered, "compile", compile_and_count):
        outcome = check(read_json(CheckCall, call))
    if problem := outcome.error or outcome.unknown:
        sys.exit(problem)
    print(json.dumps([outcome.peak_bytes, programs]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
