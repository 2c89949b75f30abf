"""Other Python environments, with real libraries and without the launcher. They are built once, under .tools."""

import fcntl
import hashlib
import shutil
import subprocess
import sys
import sysconfig
from importlib.metadata import distributions, version

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from workspaces import ROOT

UV = shutil.which("uv") or str(ROOT / ".tools/bin/uv")
LLAMA_CPP = "9222"
APPTAINER = "1.4.5"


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


def _torch_base():
    """The machine's default Python where that is new enough, which is often not the launcher's."""
    default = shutil.which("python3")
    is_usable = (
        default and subprocess.run([default, "-c", "import sys; sys.exit(sys.version_info < (3, 10))"]).returncode == 0
    )
    return default if is_usable else sys.executable


def torch():
    return built("torch", _torch_base(), ["torch==2.13.0", "numpy"])


def transformers():
    """PyTorch with the transformers of this environment, so that both read a config alike."""
    packages = ["torch==2.13.0", f"transformers=={version('transformers')}", "compressed-tensors==0.21.0"]
    return built("transformers", _torch_base(), packages)


def mlx_lm():
    backend = "mlx[cpu]" if sys.platform == "linux" else "mlx"
    return built("mlx-lm", sys.executable, [f"{backend}==0.32.5", "mlx-lm==0.32.2"])


def from_conda_forge(name, version, build="*"):
    """The folder with a package's programs. None if there is nothing to install it with."""
    folder = ROOT / ".tools/environments" / name
    folder.parent.mkdir(parents=True, exist_ok=True)
    with (folder.parent / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (done := folder / version).exists():
            if (installer := next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)) is None:
                return None
            shutil.rmtree(folder, ignore_errors=True)
            where = ["--prefix", folder, "--override-channels", "--channel", "conda-forge"]
            subprocess.run([installer, "create", "--quiet", "--yes", *where, f"{name}={version}={build}"], check=True)
            done.touch()
    return folder / "bin"


def llama_cpp():
    return from_conda_forge("llama.cpp", LLAMA_CPP, "cpu*")


def apptainer():
    return from_conda_forge("apptainer", APPTAINER)


def hydra():
    return built("hydra", sys.executable, ["hydra-core==1.3.8"])


def optuna_and_pandas():
    """A folder for PYTHONPATH, since the example that uses Optuna also imports launch."""
    python = built("optuna", sys.executable, ["optuna>=4,<6", "pandas>=2", f"numpy=={version('numpy')}"])
    return next(python.parents[1].glob("lib/*/site-packages"))


def harness():
    """A folder for PYTHONPATH with lm-evaluation-harness, and what it needs that this environment lacks."""
    folder = ROOT / ".tools/environments/lm-eval"
    locked = uv(
        "export",
        "--frozen",
        "--no-hashes",
        "--no-annotate",
        "--no-header",
        "--no-emit-project",
        "--no-dev",
        "--extra",
        "lm-eval",
        cwd=ROOT,
    )
    here = {canonicalize_name(each.name) for each in distributions()}
    lacking = [line for line in locked.splitlines() if canonicalize_name(Requirement(line).name) not in here]
    if not (done := folder / hashlib.sha256(repr(lacking).encode()).hexdigest()).exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        uv("pip", "install", "--python", sys.executable, "--no-deps", "--target", folder, *lacking, cwd=folder)
        done.touch()
    return folder


def old_jax():
    without_cuda_libraries = ["--no-deps", "jax-cuda13-plugin==0.11.0", "triton==3.6.0"]
    return built("old-jax", sys.executable, ["jax==0.11.0", "jaxlib==0.11.0"], without_cuda_libraries)


def mismatched_jax(folder):
    """Fills a folder for PYTHONPATH with a real jaxlib and the CUDA plugin of the release before it."""
    packages = ["jax==0.12.2", "jaxlib==0.12.2", "jax-cuda13-plugin==0.12.1", "jax-cuda13-pjrt==0.12.1"]
    uv("pip", "install", "--python", sys.executable, "--no-deps", "--target", folder, *packages, cwd=folder)
    return folder


def uv(*arguments, cwd):
    """Give a `cwd` outside the checkout, so that uv sees neither its settings nor its lock file."""
    return subprocess.check_output([UV, "--quiet", *arguments], cwd=cwd, text=True)


def packaged(folder, how):
    """The URL of a `wheel` or a `git` repository, made in `folder` from a copy of the source with no lock file."""
    source = folder / "source"
    left_out = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "tests", "uv.lock")
    shutil.copytree(ROOT, source, ignore=left_out)
    if how == "wheel":
        uv("build", "--wheel", "--python", sys.executable, "-o", folder, source, cwd=folder)
        (wheel,) = folder.glob("*.whl")
        return wheel.as_uri()
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        subprocess.run([*git, *arguments], cwd=source, check=True, capture_output=True)
    return f"git+{source.as_uri()}"


def installed(folder, how, *, lanes=False, extras=""):
    """launch outside the checkout, from a `wheel` or from a `git` URL. Returns the environment's Python.

    `extras` are installed as a user gets them, at the newest versions that are allowed. `lanes` instead borrows the
    libraries of this environment, which saves compiling their bytecode again.
    """
    python = folder / "environment/bin/python"
    wanted = f"launch[{extras}] @ {packaged(folder, how)}" if extras else packaged(folder, how)
    uv("venv", "--no-project", "--python", sys.executable, python.parents[1], cwd=folder)
    uv("pip", "install", "--python", python, wanted, *["--no-deps"] * lanes, cwd=folder)
    if lanes:
        (packages,) = folder.glob("environment/lib/*/site-packages")
        (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return python
