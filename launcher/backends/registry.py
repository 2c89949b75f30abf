"""Finding a backend by its name or its site, and building it with its settings."""

from collections.abc import Mapping
from typing import Any

from ..base import site
from ..base.errors import BadValue, LaunchError, suggest
from ..base.typed import structure
from ..plugins import BACKENDS, installed, load
from ..store.costs import read_prices
from ..store.runs import Run
from .backend import Backend
from .local import LocalBackend


def choose_backend(name: str) -> Backend:
    """`name` is a site of the site file, or a backend with its default settings."""
    with site.section("sites") as given:
        sites = structure(dict[str, dict[str, Any]], given, ("sites",))
        if name not in sites and not _is_installed(name):
            raise LaunchError(
                f"--on: there is no backend or site {name!r}. {suggest(name, [*installed(BACKENDS), *sites])}"
            )
        settings = dict(sites.get(name, {}))
        kind = settings.pop("backend", name)
        if not isinstance(kind, str) or not _is_installed(kind):
            raise BadValue(("sites", name, "backend"), f"name a backend. {suggest(str(kind), installed(BACKENDS))}")
        prices = read_prices(settings.pop("prices", None), ("sites", name, "prices"))
        backend = _build(kind, settings, name)
    with site.section("prices") as given:
        backend.prices = read_prices(given, ("prices",)) | prices
    return backend


def backend_of(run: Run) -> Backend:
    """The run's backend, with the settings that the run was submitted with."""
    record = run.record
    try:
        return _build(record.backend, record.site, record.backend)
    except LaunchError as error:
        raise LaunchError(f"run {run.id} cannot be opened: {error}") from None


def _is_installed(kind: str) -> bool:
    # A local run does without reading the entry points, and so starts a tenth sooner.
    return kind == "local" or kind in installed(BACKENDS)


def _build(kind: str, settings: Mapping[str, object], site_name: str) -> Backend:
    backend: type[Backend] = LocalBackend if kind == "local" else load(BACKENDS, kind)
    return backend(kind, structure(backend.settings_type, settings, ("sites", site_name)))
