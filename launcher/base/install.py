"""The shell command that adds an optional extra to the running installation of launch."""

import json
import shlex
import sys
from importlib.util import find_spec
from urllib.parse import unquote, urlparse


def install_line(extra: str) -> str:
    """The command names the folder or URL that launch came from, as an index may have another `launch`."""
    from importlib.metadata import distribution  # Slow to import, and only error messages need it.

    origin = json.loads(distribution("launch").read_text("direct_url.json") or "{}")
    url, vcs = origin.get("url"), origin.get("vcs_info")
    if origin.get("dir_info", {}).get("editable"):
        requirement = ["-e", f"{unquote(urlparse(url).path)}[{extra}]"]
    elif vcs:
        requirement = [f"launch[{extra}] @ {vcs['vcs']}+{url}@{vcs['commit_id']}"]
    else:
        requirement = [f"launch[{extra}] @ {url}" if url else f"launch[{extra}]"]
    if find_spec("pip"):
        return shlex.join([sys.executable, "-m", "pip", "install", *requirement])
    return shlex.join(["uv", "pip", "install", "--python", sys.executable, *requirement])
