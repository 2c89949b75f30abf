"""Runs seeded trials of the faults in tests/support/faults.py, and counts those that lost or left anything."""

import argparse
import sys
import tempfile
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from launcher.cli.render.text import table

sys.path.append(str(Path(__file__).parent.parent / "tests/support"))
from faults import FAULTS, trial


def outcome(seed: int) -> tuple[str, str]:
    fault = FAULTS[seed % len(FAULTS)]
    with tempfile.TemporaryDirectory() as folder:
        try:
            return fault, "recovered" if trial(Path(folder), fault, seed) else "too late"
        except Exception:
            print(f"seed {seed}, {fault}: {traceback.format_exc()}", file=sys.stderr)
            return fault, "failed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, default=range(200))
    with ThreadPoolExecutor(2) as pool:
        counts = Counter(pool.map(outcome, parser.parse_args().seeds))
    kinds = "recovered", "too late", "failed"
    print(table(("fault", *kinds), ((fault, *(counts[fault, kind] for kind in kinds)) for fault in FAULTS)))
    sys.exit(any(kind == "failed" for _, kind in counts))


if __name__ == "__main__":
    main()
