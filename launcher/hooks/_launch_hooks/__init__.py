"""Applies each change just after the program itself imports the module that it concerns, and imports nothing early.

LAUNCH_REWRITES holds the rewrites, and LAUNCH_CHECKS what to verify. Each library has a module here, whose `patches`
gives, by the name of a module to be imported, what to do to it.
"""

from __future__ import annotations

import importlib.machinery
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn

    # The name of the rewrite, and the function that applies it to a module.
    Patches = dict[str, list[tuple[str, Callable[[Any], None]]]]

_LIBRARIES = ("lalamo", "jax", "torch", "triton")


def fail(message: str) -> NoReturn:
    """Ends the process. An exception could be swallowed, by a thread or by a guarded import."""
    try:
        sys.stdout.flush()
    finally:
        os.write(2, f"launch: error: {message}\n".encode())
        os._exit(1)


def _cannot_apply(rewrite: str, library: str, problem: object) -> NoReturn:
    tested = importlib.import_module(f"{__name__}.for_{library}").TESTED_WITH
    fail(
        f"cannot apply the rewrite {rewrite} to this {library} ({problem}). It is tested with {library} {tested}. "
        "Install that, or take the rewrite away: `launch plan` shows the rule to put in rules.disable."
    )


def _exists(name: str, locations: Any) -> bool:
    for part in name.split(".")[1:]:
        spec = importlib.machinery.PathFinder.find_spec(part, list(locations or ()))
        if spec is None:
            return False
        locations = spec.submodule_search_locations
    return True


class _Loader:
    """Wraps a loader that may be shared, and leaves the real one on the module."""

    def __init__(self, loader: Any, before: Callable[[Any], None], after: Callable[[Any], None]) -> None:
        self._loader, self._before, self._after = loader, before, after

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._before(module)
        self._loader.exec_module(module)
        self._after(module)


class _Finder:
    def __init__(self) -> None:
        self._given = [os.environ.get(name) or "{}" for name in ("LAUNCH_REWRITES", "LAUNCH_CHECKS")]
        self._patches: dict[str, Patches] = {}
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        library = name.partition(".")[0]
        if library not in _LIBRARIES or name in self._finding:
            return None
        if library not in self._patches:
            import json

            hooks = importlib.import_module(f"{__name__}.for_{library}")
            self._patches[library] = hooks.patches(*map(json.loads, self._given))
        if not self._patches[library] or name not in (library, *self._patches[library]):
            return None
        # Another hook may ask every finder in turn, as this one does.
        self._finding.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._finding.discard(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self._check_targets, self._patch)
        return spec

    def _check_targets(self, module: Any) -> None:
        """A module that has been renamed would never be imported, and its rewrite would be missed in silence."""
        if hasattr(module, "__path__"):
            for name, patches in self._patches.get(module.__name__, {}).items():
                if not _exists(name, module.__path__):
                    _cannot_apply(patches[0][0], module.__name__, f"it has no module {name}")

    def _patch(self, module: Any) -> None:
        name = module.__spec__.name
        library = name.partition(".")[0]
        # A script of the user's own may be called jax.py.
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
