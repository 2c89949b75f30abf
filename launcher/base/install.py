"""The command that adds an extra to this very installation."""

import json
import shlex
import sys
from importlib.util import find_spec


def install_line(extra: str) -> str:
    """It names where launch came from, since an index may have another project of that name."""
    from importlib.metadata import distribution
    from urllib.parse import unquote, urlparse

    origin = json.loads(distribution("launch").read_text("direct_url.json") or "{}")
    url, vcs = origin.get("url"), origin.get("vcs_info")
    if origin.get("dir_info", {}).get("editable"):
        wanted = ["-e", f"{unquote(urlparse(url).path)}[{extra}]"]
    elif vcs:
        wanted = [f"launch[{extra}] @ {vcs['vcs']}+{url}@{vcs['commit_id']}"]
    else:
        wanted = [f"launch[{extra}] @ {url}" if url else f"launch[{extra}]"]
    if find_spec("pip"):
        return shlex.join([sys.executable, "-m", "pip", "install", *wanted])
    return shlex.join(["uv", "pip", "install", "--python", sys.executable, *wanted])
