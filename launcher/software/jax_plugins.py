"""JAX's accelerator plugins in a Python environment, and whether the CUDA plugin matches jaxlib."""

import re
import shlex
from pathlib import Path

from .packages import Software, version_numbers

_CUDA_PACKAGE = re.compile(r"jax-cuda\d+-(plugin|pjrt)")


def jax_cuda(software: Software) -> int | None:
    """The major CUDA version of JAX's plugin, or None if no CUDA plugin is installed."""
    return next((major for major in (12, 13) if software.version(f"jax-cuda{major}-plugin")), None)


def plugin_mismatch(software: Software) -> str | None:
    """If a CUDA plugin's version differs from jaxlib's, says so and gives the command that repairs it."""
    cuda, jaxlib = jax_cuda(software), software.packages.get("jaxlib")
    if cuda is None or jaxlib is None or software.python is None:
        return None
    plugins = sorted(item for item in software.packages.items() if _CUDA_PACKAGE.fullmatch(item[0]))
    wrong = [f"{name} {version}" for name, version in plugins if version_numbers(version) != version_numbers(jaxlib)]
    if not wrong:
        return None
    # JAX's extras tie the versions together. The "-local" one adds no CUDA libraries to an environment without them.
    extra = f"cuda{cuda}" if software.version(f"nvidia-cudnn-cu{cuda}") else f"cuda{cuda}-local"
    python = shlex.quote(software.python.path)
    install = f"{python} -m pip install" if software.version("pip") else f"uv pip install --python {python}"
    return f"jaxlib {jaxlib} does not match {' and '.join(wrong)}, which can crash JAX. Run `{install} 'jax[{extra}]'`."


def has_other_plugins(software: Software) -> bool:
    """Whether JAX could use an accelerator that is not NVIDIA's. It looks for plugins in the places where JAX does."""
    folders = [Path(folder) for folder in software.search_path]
    names = [path.name for folder in folders for path in folder.glob("jax_plugins/[!_]*")]
    entry_points = [path for folder in folders for path in folder.glob("*-info/entry_points.txt")]
    names += [path.parent.name for path in entry_points if b"[jax_plugins]" in path.read_bytes()]
    return any(name.startswith("libtpu") for name in software.packages) or any("cuda" not in name for name in names)
