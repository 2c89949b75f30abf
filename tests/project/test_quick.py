"""The lists behind `scripts/test --quick`."""

import re

import quick
from workspaces import ROOT


def test_every_listed_name_is_still_a_test_file_or_folder():
    files = list((ROOT / "tests").rglob("test_*.py"))
    names = {part for path in files for part in path.relative_to(ROOT).parts}
    names |= {name for path in files for name in re.findall(r"^def (test_\w+)", path.read_text(), re.M)}
    assert (quick.SLOW | quick.KEPT) - names == set(), "rename or remove these in tests/support/quick.py"
