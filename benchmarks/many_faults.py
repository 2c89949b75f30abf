"""Runs seeded trials of a backend's faults in tests/support, and counts those that lost, redid or misreported work."""

import argparse
import importlib
import sys
import tempfile
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import ModuleType

from launcher.cli.render.text import table

sys.path.append(str(Path(__file__).parent.parent / "tests/support"))

# By backend, the module with its `FAULTS` and `trial`, and the usual number of trials.
BACKENDS = {
    "local": ("faults", 200),
    "slurm": ("slurm_faults", 60),
    "modal": ("modal_faults", 60),
    "ssh": ("ssh_faults", 70),
}


def outcome(trials: ModuleType, seed: int) -> tuple[str, str]:
    fault = trials.FAULTS[seed % len(trials.FAULTS)]
    with tempfile.TemporaryDirectory() as folder:
        try:
            result = "recovered" if trials.trial(Path(folder), fault, seed) else "too late"
        except Exception:
            result = "failed"
            traceback.print_exc()
    print(f"seed {seed}, {fault}: {result}", file=sys.stderr)
    return fault, result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int)
    parser.add_argument("--on", choices=BACKENDS, default="local")
    parser.add_argument("--at-a-time", type=int, default=2)
    arguments = parser.parse_args()
    module, count = BACKENDS[arguments.on]
    trials = importlib.import_module(module)
    with ThreadPoolExecutor(arguments.at_a_time) as pool:
        counts = Counter(pool.map(partial(outcome, trials), arguments.seeds or range(count)))
    kinds = "recovered", "too late", "failed"
    print(table(("fault", *kinds), ((fault, *(counts[fault, kind] for kind in kinds)) for fault in trials.FAULTS)))
    sys.exit(any(kind == "failed" for _, kind in counts))


if __name__ == "__main__":
    main()
