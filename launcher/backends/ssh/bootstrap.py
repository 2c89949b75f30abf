"""The shell script that starts the agent, and the copy of the launcher that it may ask for.

The remote command is always `sh`, which reads the script from the link. So no text of the user's meets their own shell.
"""

import hashlib
import io
import shlex
import sys
import tarfile
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from ...store.digests import digest_of
from ..installing import pinned_requirements, unpinned_requirements
from ..route import Route

MARK = "launch-agent:"
DEFAULT_FOLDER = "~/.local/share/launch"

_PACKAGE = Path(__file__).parents[2]
_DIGEST_LENGTH = 16


def script(route: Route, setup: Sequence[str], extras: Sequence[str]) -> bytes:
    """`extras` are those of launch that the far side needs."""
    requirements = [*pinned_requirements(()), *(each for extra in extras for each in unpinned_requirements(extra))]
    python_version = f"{sys.version_info.major}.{sys.version_info.minor}"
    variables = {
        "mark": MARK,
        "site_folder": route.folder or DEFAULT_FOLDER,
        "site_setup": "\n".join(setup),
        "site_python": route.python or "",
        "python_version": python_version,
        "requirements": "\n".join(requirements),
        "extras": " ".join(extras),
        "code_digest": _code_digest()[:_DIGEST_LENGTH],
        "environment_digest": digest_of([requirements, python_version])[:_DIGEST_LENGTH],
        "choice_digest": digest_of([requirements, python_version, route.python, setup])[:_DIGEST_LENGTH],
    }
    lines = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
    lines.append((Path(__file__).parent / "start_agent.sh").read_text())
    # The login files get no part of the link. It is one line, so that sh has read all of it before anything runs.
    login = f'exec "$(command -v bash || echo sh)" -l -c {shlex.quote("\n".join(lines))}'
    return f'export LAUNCH_FIRST_PATH="$PATH"; exec 8<&0 9>&1 </dev/null >/dev/null; {login}\n'.encode()


@cache
def _code_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(_PACKAGE.rglob("*")):
        if "__pycache__" not in path.parts and path.is_file():
            digest.update(bytes(path.relative_to(_PACKAGE)) + b"\0" + path.read_bytes())
    return digest.hexdigest()


def packed_launcher() -> bytes:
    """An archive of the launcher, behind its length in twelve digits."""
    from ...store.snapshot import copy_packages  # It is needed once for each release and machine.

    archive = io.BytesIO()
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=archive, mode="w:gz") as tar:
        copy_packages((), packages := Path(folder, "packages"))
        tar.add(packages, ".")
    return b"%012d" % archive.tell() + archive.getvalue()
