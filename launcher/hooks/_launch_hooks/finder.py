"""The import hook, which runs a library's patches after each module that they name has been executed."""

from __future__ import annotations

import importlib.machinery
import os
import sys

from .patching import Patches, fail

# Importing `typing` would slow the start of every Python process in a job.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.abc import Loader
    from types import ModuleType
    from typing import Any, NoReturn

_LIBRARIES = ("lalamo", "jax", "torch", "triton")


def _cannot_apply(rewrite: str, library: str, problem: object) -> NoReturn:
    tested = importlib.import_module(f".for_{library}", __package__).TESTED_WITH
    fail(
        f"cannot apply the rewrite {rewrite} to this {library} ({problem}). It is tested with {library} {tested}. "
        "Install that, or take the rewrite away: `launch plan` shows the rule to put in rules.disable."
    )


def _exists(name: str, locations: Sequence[str] | None) -> bool:
    """Whether the submodule `name` exists, found without importing it. `locations` is its top package's path."""
    for part in name.split(".")[1:]:
        spec = importlib.machinery.PathFinder.find_spec(part, list(locations or ()))
        if spec is None:
            return False
        locations = spec.submodule_search_locations
    return True


class _Loader:
    """Wraps a module's real loader, which other modules may share and so must not be changed."""

    def __init__(self, loader: Loader, finder: _Finder) -> None:
        self._loader, self._finder = loader, finder

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._finder.check_modules_exist(module)
        self._loader.exec_module(module)
        self._finder.patch(module, module.__spec__.name)


class _Finder:
    """A finder on `sys.meta_path` that lets the other finders locate a module, and then wraps its loader."""

    def __init__(self) -> None:
        self._rewrites_and_checks = [os.environ.get(name) or "{}" for name in ("LAUNCH_REWRITES", "LAUNCH_CHECKS")]
        self._patches: dict[str, Patches] = {}
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None) -> Any:
        library = name.partition(".")[0]
        if library not in _LIBRARIES or name in self._finding:
            return None
        if library not in self._patches:
            import json  # Kept out of start-up: most processes never import one of the libraries.

            hooks = importlib.import_module(f".for_{library}", __package__)
            self._patches[library] = hooks.patches(*map(json.loads, self._rewrites_and_checks))
        if not self._patches[library] or name not in (library, *self._patches[library]):
            return None
        # Another import hook may also ask every finder in turn, which would recurse without this guard.
        self._finding.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._finding.discard(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self)
        return spec

    def check_modules_exist(self, module: ModuleType) -> None:
        """Fails if a library lacks a module to be patched. Otherwise a rename would silently skip the rewrite."""
        if hasattr(module, "__path__"):
            for name, patches in self._patches.get(module.__name__, {}).items():
                if not _exists(name, module.__path__):
                    _cannot_apply(patches[0][0], module.__name__, f"it has no module {name}")

    def patch(self, module: ModuleType, name: str) -> None:
        library = name.partition(".")[0]
        # This is not the library but a script of the user's with the same name, such as jax.py.
        if name == library and not hasattr(module, "__path__"):
            return
        for rewrite, patch in self._patches[library].get(name, ()):
            try:
                patch(module)
            except Exception as error:
                _cannot_apply(rewrite, library, error)


def install() -> None:
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
