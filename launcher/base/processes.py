"""Starting one of the launcher's own modules as a process that outlives this one."""

import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import IO


def start_detached(arguments: Sequence[str], directory: str, log: IO[bytes], pass_fds: Sequence[int] = ()) -> None:
    """`arguments` start with the module's name."""
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", *arguments],
        cwd=directory,
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        pass_fds=pass_fds,
        start_new_session=True,
    )
    # A notebook that submits a thousand runs would otherwise keep a zombie for each.
    threading.Thread(target=process.wait, daemon=True).start()
