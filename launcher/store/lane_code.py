"""The source files that a lane's results depend on."""

import ast
import importlib
from collections.abc import Iterable, Iterator
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

from ..plugins import LANES, installed


@cache
def lane_files(lane: str) -> dict[str, Path]:
    """By their paths from the folder that holds the lane's top-level package.

    A lane can call anything in that package, so all of it counts, except the modules that only its other lanes import.
    """
    module = installed(LANES)[lane].module
    package = module.partition(".")[0]
    sources = _sources(package)
    entries = {point.module for point in installed(LANES).values() if point.module.partition(".")[0] == package}
    others = {name for entry in entries - {module} for name in _reachable(entry, frozenset(entries))}
    kept = sources.keys() - others | (_reachable(module, frozenset(entries)) if others else set())
    return {_file_name(name, sources[name]): sources[name] for name in sorted(kept)}


def _file_name(module: str, path: Path) -> str:
    return module.replace(".", "/") + ("/__init__.py" if path.name == "__init__.py" else ".py")


@cache
def _sources(package: str) -> dict[str, Path]:
    """The file of each module in a top-level package, by the module's name."""
    top = importlib.import_module(package)
    if not hasattr(top, "__path__"):
        return {package: Path(str(top.__file__))}
    files = ((Path(root), path) for root in top.__path__ for path in Path(root).rglob("*.py"))
    return {
        ".".join([package, *path.relative_to(root).with_suffix("").parts]).removesuffix(".__init__"): path
        for root, path in files
    }


@cache
def _reachable(entry: str, entries: frozenset[str]) -> set[str]:
    """The modules that a lane imports, directly or not. A lane with a folder to itself may load all of that by name."""
    sources = _sources(entry.partition(".")[0])
    folder = entry if entry in sources and sources[entry].name == "__init__.py" else entry.rpartition(".")[0]
    has_own_folder = not any(f"{other}.".startswith(f"{folder}.") for other in entries - {entry})
    waiting = [name for name in sources if name == entry or (has_own_folder and name.startswith(f"{folder}."))]
    reached: set[str] = set()
    while waiting:
        if (name := waiting.pop()) in sources and name not in reached:
            reached.add(name)
            waiting += [name.rpartition(".")[0], *_imports(name, sources[name])]
    return reached


@cache
def _imports(module: str, path: Path) -> list[str]:
    """Every name that the module may import, at any depth of its code. Some of them are not modules."""
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    try:
        return list(_imported_names(ast.walk(ast.parse(path.read_bytes())), package))
    except (SyntaxError, ImportError):
        # A file that is being edited says nothing yet about what it needs, so all of the package counts.
        return list(_sources(module.partition(".")[0]))


def _imported_names(nodes: Iterable[ast.AST], package: str) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (base, *(f"{base}.{alias.name}" for alias in node.names))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and 0 < len(node.value) < 200:
            # It may be given to `import_module`.
            yield from (node.value, f"{package}.{node.value.lstrip('.')}")
