"""Rewrites the tables of the manual that come from the code. Run it after changing a rule, a known error or a card.

The table of architectures comes from the models that the tests compare with transformers.
"""

import re
import runpy
from collections.abc import Iterable, Sequence
from pathlib import Path

from launcher.base.typed import type_name, typed_fields
from launcher.hardware.catalog import builtin_cards
from launcher.rules.failures import KNOWN
from launcher.rules.registry import RULES
from launcher.spec.rule_choices import Rewrites

DOCS = Path(__file__).parent.parent / "docs"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join('' if cell is None else str(cell) for cell in line)} |\n" for line in lines)


def architectures() -> str:
    variants: dict[str, list[str]] = {}
    for model_type, variant, _ in runpy.run_path(str(DOCS.parent / "tests/support/oracle_models.py"))["MODELS"]:
        variants.setdefault(model_type, []).append(variant)
    rows = ((f"`{name}`", "; ".join(variants[name])) for name in sorted(variants))
    return table(("`model_type`", "Compared with transformers"), rows)


def tables() -> dict[str, str]:
    return {
        "architectures": architectures(),
        "rules": table(
            ("Rule", "When", "Does"),
            ((f"[`{rule.id}`]({rule.source})", rule.when, rule.does) for rule in RULES.values()),
        ),
        "rewrites": table(
            ("Key", "Value", "Meaning"),
            (
                (f"`{library}.{name}`", type_name(kind), field.metadata["help"])
                for library, (_, settings) in typed_fields(Rewrites).items()
                for name, (field, kind) in typed_fields(settings).items()
            ),
        ),
        "errors": table(("Id", "Cause", "Fix"), ((f"`{known.id}`", known.why, known.fix) for known in KNOWN.values())),
        "cards": table(
            ("Card", "Also called", "Reported as", "Arch", "MiB", "Multiprocessors", "Shared bytes"),
            (
                (
                    f"`{card.id}`",
                    ", ".join(f"`{alias}`" for alias in card.aliases),
                    card.device.name,
                    card.device.arch,
                    "unified" if card.device.unified_memory else card.device.memory_mib,
                    card.device.multiprocessors,
                    card.device.shared_memory,
                )
                for card in builtin_cards()
            ),
        ),
    }


def regenerated(page: str) -> str:
    made = tables()
    block = r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)"
    return re.sub(block, lambda match: match[1] + made[match[2]] + match[3], page, flags=re.S)


if __name__ == "__main__":
    for path in DOCS.glob("*.md"):
        path.write_text(regenerated(path.read_text()))
