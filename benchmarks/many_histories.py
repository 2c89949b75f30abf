"""Goes through seeded histories of tests/support/histories.py, and counts the seeds that gave a wrong result."""

import argparse
import sys
import traceback
from collections import Counter
from pathlib import Path

from launcher.cli.render.text import table

sys.path.append(str(Path(__file__).parent.parent / "tests/support"))
from histories import explore


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, default=range(1, 11))
    parser.add_argument("--histories", type=int, default=10, help="for each seed")
    parser.add_argument("--steps", type=int, default=12, help="the most in one history")
    parser.add_argument("--shrink", action="store_true", help="look for the shortest history that fails")
    arguments, seen, failed = parser.parse_args(), Counter[str](), 0
    for seed in arguments.seeds:
        try:
            seen += explore(seed, histories=arguments.histories, steps=arguments.steps, shrink=arguments.shrink)
        except Exception as error:
            print(f"seed {seed}:", *traceback.format_exception(error, limit=-2), file=sys.stderr, flush=True)
            failed += 1
    print(table(("what", "times"), [*sorted(seen.items()), ("seeds that failed", failed)]))
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
