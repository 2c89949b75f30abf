"""Every third-party package that the source imports is declared in pyproject.toml."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from workspaces import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
OURS = {"launcher", "launcher_jobs"}


def declared(*extras):
    lines = [*PROJECT["dependencies"], *(line for extra in extras for line in PROJECT["optional-dependencies"][extra])]
    return {canonicalize_name(Requirement(line).name) for line in lines}


def imported_modules(path):
    """Top-level names, also of imports that are inside functions or only for type checking."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


# The launcher's child process, which runs a lane, writes TensorBoard's files with a package from `lanes`.
@pytest.mark.parametrize(
    ("folder", "extras"), [("launcher", ["slurm", "modal", "lanes"]), ("jobs", ["lanes", "lm-eval"])]
)
def test_every_imported_package_is_declared(folder, extras):
    providers, allowed = packages_distributions(), declared(*extras)
    third_party = {
        module: str(path.relative_to(ROOT))
        for path in (ROOT / folder).rglob("*.py")
        for module in imported_modules(path)
        if module not in sys.stdlib_module_names | OURS
    }
    # A package that is not installed here, as lm-eval is not, must be declared by its module's name.
    undeclared = {
        module: path
        for module, path in third_party.items()
        if not allowed & set(map(canonicalize_name, providers.get(module, [module])))
    }
    assert len(third_party) > 5 and undeclared == {}
