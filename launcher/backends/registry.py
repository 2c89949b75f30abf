"""Finding a backend by its name or its site, and building it with its settings."""

from collections.abc import Callable, Mapping
from typing import Any

from ..base import site
from ..base.errors import BadValue, LaunchError, suggest
from ..base.typed import structure
from ..plugins import BACKENDS, installed, load
from ..store.costs import read_prices
from ..store.runs import Run
from .backend import Backend
from .local import LocalBackend


def choose_backend(name: str, notify: Callable[[str], None] | None = None) -> Backend:
    """`name` is a site of the site file, a backend with its default settings, or `ssh://HOST`."""
    with site.section("sites") as given:
        sites = structure(dict[str, dict[str, Any]], given, ("sites",))
        backend = _for_site(name, dict(sites[name]), notify) if name in sites else None
    if backend is None:
        kind, settings = ("ssh", {"host": name}) if name.startswith("ssh://") else (name, {})
        if not _is_installed(kind):
            raise LaunchError(
                f"--on: there is no backend or site {name!r}. {suggest(name, [*installed(BACKENDS), *sites])}"
            )
        try:
            backend = build_backend(kind, settings, name, notify)
        except BadValue as error:
            where = "Write it as --on ssh://HOST." if kind == "ssh" else "Add a site for it to the site file."
            raise LaunchError(f"--on {name}: {error.key[-1]}: {error.problem} {where}") from None
    with site.section("prices") as given:
        backend.prices = read_prices(given, ("prices",)) | backend.prices
    return backend


def _for_site(name: str, settings: dict[str, Any], notify: Callable[[str], None] | None) -> Backend:
    kind = settings.pop("backend", name)
    if not isinstance(kind, str) or not _is_installed(kind):
        raise BadValue(("sites", name, "backend"), f"name a backend. {suggest(str(kind), installed(BACKENDS))}")
    prices = read_prices(settings.pop("prices", None), ("sites", name, "prices"))
    backend = build_backend(kind, settings, name, notify)
    backend.prices = prices
    return backend


def backend_of(run: Run, notify: Callable[[str], None] | None = None) -> Backend:
    """The run's backend, with the settings that the run was submitted with."""
    record = run.record
    try:
        return build_backend(record.backend, record.site, record.backend, notify)
    except LaunchError as error:
        raise LaunchError(f"run {run.id} cannot be opened: {error}") from None


def _is_installed(kind: str) -> bool:
    # A local run does without reading the entry points, and so starts a tenth sooner.
    return kind == "local" or kind in installed(BACKENDS)


def build_backend(
    kind: str, settings: Mapping[str, object], site_name: str, notify: Callable[[str], None] | None = None
) -> Backend:
    backend: type[Backend] = LocalBackend if kind == "local" else load(BACKENDS, kind)
    try:
        built = backend.for_site(kind, structure(backend.settings_type, settings))
    except BadValue as error:
        raise BadValue(("sites", site_name, *error.key), error.problem) from None
    built.notify = notify or built.notify
    return built
