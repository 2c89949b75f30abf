"""When the program first needs a device: joins its nodes, and verifies XLA's flags and JAX's platform."""

from __future__ import annotations

import os
import subprocess
import sys
import threading
from functools import partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import fail

if TYPE_CHECKING:
    from . import Patches

TESTED_WITH = "0.11 and 0.12"

_BRIDGE = "jax._src.xla_bridge"
# XLA reads its flags once, and shows few of them. Equal flags give equal bytes here, in any process.
_PRINT_OPTIONS = (
    "import sys; sys.path[:] = sys.argv[1:]; from jaxlib import xla_client; "
    "print(xla_client.CompileOptions().SerializeAsString().hex())"
)


def _restore(planned: str) -> None:
    """Many scripts assign XLA_FLAGS. The rules' flags go first, so that the script's own value of one still wins."""
    current = os.environ.get("XLA_FLAGS", "")
    if current.strip() and not current.lstrip().startswith("-") and Path(current).is_file():
        current = Path(current).read_text()
    # The launcher puts them first too, and the user's items of a list flag after ours.
    if planned and not all(word in current for word in planned.split()):
        print(f"launch: the program has changed XLA_FLAGS, so {planned} is put back in front", file=sys.stderr)
        os.environ["XLA_FLAGS"] = f"{planned} {current}"


def _start_reference() -> subprocess.Popen[str] | None:
    if not os.environ.get("XLA_FLAGS", "").strip():
        return None
    command = [sys.executable, "-c", _PRINT_OPTIONS, *map(str, sys.path)]
    return subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    )


def _verify_flags(reference: subprocess.Popen[str], planned: str) -> None:
    expected = reference.communicate()[0].split()[-1:]
    parsed = sys.modules["jaxlib.xla_client"].CompileOptions().SerializeAsString()
    if not expected:
        print("launch: XLA_FLAGS could not be verified, as a fresh Python does not load jaxlib", file=sys.stderr)
    elif expected != [parsed.hex()]:
        fail(
            f"XLA_FLAGS ({os.environ['XLA_FLAGS']}) did not take effect: XLA had read the variable before it was "
            "changed. Set it in the spec's env, and not in the program."
        )
    for word in planned.split():
        if word.startswith("--xla_backend_extra_options="):
            for option in word.partition("=")[2].split(","):
                if option.partition("=")[0].strip('"').encode() not in parsed:
                    fail(f"XLA did not parse {option}. Remove any word in XLA_FLAGS that does not start with `--`.")


def _verify_platform(planned: str, started: dict[str, Any]) -> None:
    """A process that chooses another platform, or hides the cards from itself, means it."""
    wanted = planned.partition(",")[0]
    chosen = sys.modules["jax"].config.jax_platforms != planned or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not chosen and wanted not in started:
        fail(f"JAX is on {', '.join(started)}, and the job was planned for {wanted}. See `launch doctor`.")


def _watch_start(checks: dict[str, Any], bridge: Any) -> None:
    start, lock, waiting = bridge.backends, threading.RLock(), [True]

    @wraps(start)
    def backends() -> Any:
        if not waiting:
            return start()
        with lock:
            if not waiting:
                return start()
            waiting.clear()
            _restore(checks["xla_flags"])
            reference = _start_reference()
            try:
                started = start()
            except BaseException:
                waiting.append(True)
                if reference:
                    reference.communicate()
                raise
            if reference:
                _verify_flags(reference, checks["xla_flags"])
            if checks["platforms"]:
                _verify_platform(checks["platforms"], started)
            return started

    bridge.backends = backends


def _join_nodes_first(bridge: Any) -> None:
    start, waiting = bridge.backends, [True]

    @wraps(start)
    def backends() -> Any:
        if waiting:
            waiting.clear()
            # That service would take SIGTERM for itself.
            sys.modules["jax"].config.update("jax_enable_preemption_service", False)
            if os.environ["JAX_COORDINATOR_ADDRESS"].startswith("127."):
                # With every node on one machine, CPU collectives need not listen on the network.
                make = bridge._jax.make_gloo_tcp_collectives
                bridge._jax.make_gloo_tcp_collectives = partial(make, hostname="127.0.0.1")
            sys.modules["jax"].distributed.initialize(
                num_processes=int(os.environ["JAX_NUM_PROCESSES"]),
                process_id=int(os.environ["JAX_PROCESS_ID"]),
                cluster_detection_method="deactivate",
            )
        return start()

    bridge.backends = backends


def _verify_version(planned: str, module: Any) -> None:
    if module.__version__.split(".")[:3] != planned.partition("+")[0].split(".")[:3]:
        fail(
            f"the flags were planned for jax {planned}, and {sys.executable} has {module.__version__}. "
            "Name this interpreter with the spec's `python` key, or with `launch exec --python`."
        )


def patches(rewrites: dict[str, Any], checks: dict[str, Any]) -> Patches:
    found: Patches = {}
    if rewrites.get("jax.distributed"):
        found[_BRIDGE] = [("jax.distributed", _join_nodes_first)]
    if checks:
        found.setdefault(_BRIDGE, []).append(("jax.checks", partial(_watch_start, checks)))
    if "jax" in checks.get("versions", ()):
        found["jax"] = [("jax.checks", partial(_verify_version, checks["versions"]["jax"]))]
    return found
