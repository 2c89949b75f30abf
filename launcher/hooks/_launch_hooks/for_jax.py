"""When the program first needs a device, this connects its nodes and verifies XLA's flags and JAX's platform."""

from __future__ import annotations

import os
import subprocess
import sys
import threading
from functools import partial, wraps
from pathlib import Path
from types import ModuleType
from typing import Any

from .patching import Patches, fail

TESTED_WITH = "0.11 and 0.12"

_BRIDGE = "jax._src.xla_bridge"
# XLA reads its flags once and exposes few of them, but equal flags serialize to equal bytes in any process.
_PRINT_OPTIONS = (
    "import sys; sys.path[:] = sys.argv[1:]; from jaxlib import xla_client; "
    "print(xla_client.CompileOptions().SerializeAsString().hex())"
)


def _restore_flags(planned: str) -> None:
    """Puts the planned flags back if the program has overwritten XLA_FLAGS, as many scripts do.

    They go in front, so that the program's own value for a flag still wins.
    """
    current = os.environ.get("XLA_FLAGS", "")
    if current.strip() and not current.lstrip().startswith("-") and Path(current).is_file():
        current = Path(current).read_text()
    # Words are matched as substrings, because the user's items may have been appended to a flag that is a list.
    if planned and not all(word in current for word in planned.split()):
        print(f"launch: the program has changed XLA_FLAGS, so {planned} is put back in front", file=sys.stderr)
        os.environ["XLA_FLAGS"] = f"{planned} {current}"


def _start_reference() -> subprocess.Popen[str] | None:
    """Starts a fresh Python that prints how XLA parses the current XLA_FLAGS, for `_verify_flags`."""
    if not os.environ.get("XLA_FLAGS", "").strip():
        return None
    command = [sys.executable, "-c", _PRINT_OPTIONS, *map(str, sys.path)]
    return subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    )


def _verify_flags(reference: subprocess.Popen[str], planned: str) -> None:
    """Fails if XLA's options here differ from the reference process's, or lack a planned backend option."""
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


def _verify_platform(planned: str, started: dict[str, object]) -> None:
    """Fails if JAX fell back to another platform, unless the program chose that or hid the cards itself."""
    wanted = planned.partition(",")[0]
    is_deliberate = sys.modules["jax"].config.jax_platforms != planned or os.environ.get("CUDA_VISIBLE_DEVICES") in (
        "",
        "-1",
    )
    if not is_deliberate and wanted not in started:
        fail(f"JAX is on {', '.join(started)}, and the job was planned for {wanted}. See `launch doctor`.")


def _verify_on_start(checks: dict[str, Any], bridge: Any) -> None:
    """Wraps JAX's start of its backends, so that the first successful start is verified against the plan."""
    start, lock, waiting = bridge.backends, threading.RLock(), [True]

    @wraps(start)
    def backends() -> object:
        if not waiting:
            return start()
        with lock:
            if not waiting:
                return start()
            waiting.clear()
            _restore_flags(checks["xla_flags"])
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
    """Wraps JAX's start of its backends, so that `jax.distributed` is initialized before it."""
    start, waiting = bridge.backends, [True]

    @wraps(start)
    def backends() -> object:
        if waiting:
            waiting.clear()
            # JAX's preemption service would take over SIGTERM, which the lane needs for saving a checkpoint.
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


def _verify_version(planned: str, module: ModuleType) -> None:
    if module.__version__.split(".")[:3] != planned.partition("+")[0].split(".")[:3]:
        fail(
            f"the flags were planned for jax {planned}, and {sys.executable} has {module.__version__}. "
            "Name this interpreter with the spec's `python` key, or with `launch exec --python`."
        )


def patches(rewrites: dict[str, object], checks: dict[str, Any]) -> Patches:
    by_module: Patches = {}
    if rewrites.get("jax.distributed"):
        by_module[_BRIDGE] = [("jax.distributed", _join_nodes_first)]
    if checks:
        by_module.setdefault(_BRIDGE, []).append(("jax.checks", partial(_verify_on_start, checks)))
    if "jax" in checks.get("versions", ()):
        by_module["jax"] = [("jax.checks", partial(_verify_version, checks["versions"]["jax"]))]
    return by_module
