"""Apptainer from conda-forge, an image for it with a Python of its own, and stand-ins for the other engines."""

import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

IMAGE_PATH = "/usr/bin:/bin:/opt/python/bin"
# It runs the command on the host, with only the variables, and in the folder, that the options give a container.
FAKE_DOCKER = f"""#!{sys.executable} -S
import json, os, sys
words, notes = sys.argv[1:], os.path.dirname(sys.argv[0])
with open(notes + "/calls", "a") as calls:
    print(json.dumps(words), file=calls)
if words[0] == "pull":
    sys.exit("Error response from daemon: manifest unknown") if "missing" in words[1] else open(notes + "/image", "w").write("one")
elif words[0] == "image":
    print(open(notes + "/image").read()) if os.path.exists(notes + "/image") else sys.exit("No such image")
elif words[0] == "run":
    end = words.index("--entrypoint=sh")
    given = [word.split("=", 2)[1:] for word in words[:end] if word.startswith("--env=")]
    env = {{"PATH": "/usr/bin:/bin"}} | {{each[0]: each[1] if each[1:] else os.environ[each[0]] for each in given}}
    os.chdir(next((word[10:] for word in words[:end] if word.startswith("--workdir=")), "/"))
    os.execve("/bin/sh", ["sh", *words[end + 2 :]], env)
"""


def build_image(folder, apptainer):
    """A SIF with BusyBox, this Python's interpreter, and the metadata of a JAX that no other Python here has."""
    if not (busybox := shutil.which("busybox")):
        pytest.skip("the image is made from BusyBox: install busybox-static")
    root, python = folder / "root", Path(sys.executable).resolve()
    library = root / f"opt/python/lib/{Path(sysconfig.get_path('stdlib')).name}"
    left_out = ("site-packages", "test", "config-*", "idlelib", "ensurepip", "*.opt-?.pyc", "tkinter", "lib2to3")
    shutil.copytree(sysconfig.get_path("stdlib"), library, ignore=shutil.ignore_patterns(*left_out))
    (library / "site-packages/jax-0.12.1.dist-info").mkdir(parents=True)
    for name in ("bin", "opt/python/bin", ".singularity.d/env"):
        (root / name).mkdir(parents=True)
    shutil.copy(python, root / "opt/python/bin/python")
    shutil.copy(busybox, root / "bin")
    needed = subprocess.run(["ldd", python, busybox], capture_output=True, text=True).stdout
    for path in set(re.findall(r"(/\S+) \(0x", needed)):
        (copy := root / (path[1:] if "ld-linux" in path else f"lib/{Path(path).name}")).parent.mkdir(
            parents=True, exist_ok=True
        )
        shutil.copy(path, copy)
    for name in set(subprocess.check_output([busybox, "--list"], text=True).split()) - {"busybox"}:
        (root / "bin" / name).symlink_to("busybox")
    (root / ".singularity.d/env/10-image.sh").write_text(f"export PATH={IMAGE_PATH} PYTHONPATH=/of/the/image\n")
    env = {"PATH": f"{apptainer}:/usr/bin:/bin", "HOME": str(folder)}
    command = ["apptainer", "--silent", "build", "--mksquashfs-args=-noI -noD -noF", folder / "python.sif", root]
    subprocess.run(command, env=env, check=True)
    shutil.rmtree(root)
    return folder / "python.sif"
