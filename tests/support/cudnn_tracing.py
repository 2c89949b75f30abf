"""Traces a lane as on one card: in bfloat16, without a mesh, and through JAX's real cuDNN primitives.

    python cudnn_tracing.py LANE=SETTINGS_AS_JSON ...

It prints how many programs of each lane call cuDNN. Nothing is compiled, so no card is needed. `launch check` uses a
stand-in for cuDNN, whose results keep the type of its arguments. The real primitives' results have no mesh.
"""

import json
import sys
from pathlib import Path
from unittest import mock

import lalamo  # noqa: F401 (it has to come before jax)

# isort: split
import jax
from jax._src.cudnn import fused_attention_stablehlo as cudnn

from launcher.child.rehearsal import MeasuringRehearsal
from launcher.child.settings import filled_settings
from launcher.lane import Context
from launcher.plugins import load_lane


def programs_with_cudnn(name, given):
    lane, programs = load_lane(name), {}
    context = Context(output=Path("unused"), attention="cudnn", memory_bytes=2**33)
    options = {"compiles": False, "has_devices": True, "on_traced": programs.setdefault}
    with filled_settings(lane.settings, given, {}, ()) as settings:
        lane.rehearse(lane.prepare(settings), MeasuringRehearsal(context, jax.devices, lambda _: None, **options))
    return sum("dot_product_attention_fwd" in str(traced.jaxpr) for traced in programs.values())


if __name__ == "__main__":
    lanes = (argument.split("=", 1) for argument in sys.argv[1:])
    with mock.patch.object(cudnn, "check_cudnn_version", return_value=91100):
        print(json.dumps({name: programs_with_cudnn(name, json.loads(given)) for name, given in lanes}))
