"""Other Python environments, with real libraries and without the launcher. They are built once, under .tools."""

import fcntl
import hashlib
import shutil
import subprocess
import sys

from support import ROOT

UV = shutil.which("uv") or str(ROOT / ".tools/bin/uv")


def built(name, base, *installs):
    folder = ROOT / ".tools/environments" / name
    python, done = folder / "bin/python", folder / hashlib.sha256(repr(installs).encode()).hexdigest()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not done.exists():
            subprocess.run(
                [UV, "venv", "--quiet", "--clear", "--seed", "--no-project", "--python", base, folder], check=True
            )
            for arguments in installs:
                # pip, because it takes a CPU build of PyTorch where it is configured with one.
                subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-compile", *arguments], check=True)
            done.touch()
    return python


def torch():
    """On the machine's default Python where that is new enough, which is often not the launcher's."""
    default = shutil.which("python3")
    is_usable = (
        default and subprocess.run([default, "-c", "import sys; sys.exit(sys.version_info < (3, 10))"]).returncode == 0
    )
    return built("torch", default if is_usable else sys.executable, ["torch==2.13.0", "numpy"])


def old_jax():
    without_cuda_libraries = ["--no-deps", "jax-cuda13-plugin==0.11.0", "triton==3.6.0"]
    return built("old-jax", sys.executable, ["jax==0.11.0", "jaxlib==0.11.0"], without_cuda_libraries)
