"""The hooks run in the job's own interpreter, which may be Python 3.7 with no packages."""

import ast
import sys
from pathlib import Path

import pytest

from launcher import hooks


@pytest.mark.parametrize("path", sorted(Path(hooks.__file__).parent.rglob("*.py")), ids=lambda path: path.name)
def test_hooks_use_only_the_syntax_of_python_37_and_the_standard_library(path):
    nodes = list(ast.walk(ast.parse(path.read_text(), feature_version=(3, 7))))
    imported = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    imported += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    assert {name.partition(".")[0] for name in imported} <= sys.stdlib_module_names
