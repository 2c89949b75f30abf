"""Which Python a command runs, and what that one has installed."""

import os
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.software import toolkit
from launcher.software.interpreter import find_interpreter
from launcher.software.packages import inspect_software


@pytest.fixture
def files(workspace, monkeypatch):
    monkeypatch.chdir(workspace.path)
    monkeypatch.setattr(toolkit, "SYSTEM_CUDA", workspace.path / "system")

    def create(*names, text=""):
        for name in names:
            workspace.write(name, text).chmod(0o755)

    create("bin/python", "my env/bin/python")
    create("bin/lalamo", text=f"#!/bin/sh\n'''exec' '{workspace.path}/my env/bin/python' \"$0\" \"$@\"\n' '''\n")
    create("train.py", text="#!/usr/bin/env python\n")
    create(
        "job.sh",
        text="#!/bin/bash\n# don't stop\nset -e\nsource 'my env/bin/activate'\nif true; then\n  python \\\n -I a.py\nfi\n",
    )
    return create


@pytest.mark.parametrize(
    ("command", "found"),
    [
        (["python", "-u", "a.py", "-I"], ("bin", "python", None)),
        (["env", "A=1", "nice", "-n", "5", "python", "-m", "lalamo.main"], ("bin", "lalamo", None)),
        (["lalamo", "chat"], ("my env/bin", "lalamo", None)),
        (["./train.py"], ("bin", "train.py", None)),
        (["bash", "-ec", "echo python && 'my env/bin/python' a.py | tee log"], ("my env/bin", "python", None)),
        (["bash", "job.sh"], ("my env/bin", "python", "python -I")),
        (["./job.sh"], ("my env/bin", "job.sh", "python -I")),
        (["python", "-W", "error", "-uE", "a.py"], ("bin", "python", "python -uE")),
        (["sh", "-c", "export PYTHONPATH=src; python a.py"], ("bin", "python", "PYTHONPATH=src")),
        (["sh", "-c", "PYTHONPATH=src:$PYTHONPATH python a.py"], ("bin", "python", None)),
        (["sh", "-c", "PYTHONPATH=src true; python a.py"], ("bin", "python", None)),
        (["echo", "python"], None),
        (["bash", "-c", "echo 'unclosed"], None),
    ],
)
def test_the_interpreter_of_a_command(workspace, files, command, found):
    python = find_interpreter(command, workspace.env)
    described = python and (os.path.dirname(os.path.relpath(python.path)), python.program, python.isolated_by)  # noqa: PTH120
    assert described == found


@given(
    st.lists(
        st.sampled_from(
            ["bash", "-c", "env", "A=", "'", '"', ";", "\\", ".", "source", "", "~x", "$", "x" * 300, "\n", "true"]
        )
    )
)
def test_words_with_no_python_in_them_give_none(words):
    assert find_interpreter(words, os.environ) is None
    assert find_interpreter(["bash", "-c", " ".join(words)], os.environ) is None


def test_versions_are_the_childs_and_nothing_is_imported(workspace, old_jax_python):
    workspace.fake_packages(tilelang="0.1.7")
    workspace.write("packages/jax/__init__.py", "raise SystemExit('imported')")
    workspace.write("packages/My.Package.egg-info/PKG-INFO", "Version: 2.0\n")
    theirs, ours = (
        inspect_software([str(python)], workspace.env).packages for python in (old_jax_python, sys.executable)
    )
    assert [theirs.get(name) for name in ("jaxlib", "tilelang", "my-package", "lalamo")] == [
        "0.11.0",
        "0.1.7",
        "2.0",
        None,
    ]
    assert ours["lalamo"] == "0.17.0" and ours["jaxlib"] != "0.11.0"


@pytest.mark.parametrize(
    ("program", "variable", "is_found"),
    [
        ("home/bin/nvcc", "CUDA_HOME", True),
        ("home/bin/nvcc", "CUDA_PATH", True),
        ("home/bin/nvcc", "OTHER", False),
        ("home/bin/ptxas", "CUDA_HOME", False),
        ("bin/nvcc", "OTHER", True),
        ("site/nvidia/cu13/bin/nvcc", "OTHER", True),
        ("site/nvidia/cuda_nvcc/bin/ptxas", "OTHER", False),
        ("system/bin/nvcc", "OTHER", True),
    ],
)
def test_nvcc_is_usable_only_if_the_binary_exists(workspace, files, program, variable, is_found):
    files(program)
    environment = {"PATH": str(workspace.path / "bin"), variable: str(workspace.path / "home")}
    assert toolkit.find_toolkit(environment, [workspace.path / "site"]).nvcc == (
        str(workspace.path / program) if is_found else None
    )


def test_only_a_cuda_13_ptxas_is_offered(workspace, files):
    files("cuda-12.8/bin/ptxas", "site/nvidia/cu13/bin/ptxas")
    assert toolkit.find_toolkit({"CUDA_HOME": "cuda-12.8", "PATH": ""}, []).ptxas13 is None
    assert "cu13" in toolkit.find_toolkit({"CUDA_HOME": "cuda-12.8", "PATH": ""}, [workspace.path / "site"]).ptxas13


def test_only_folders_of_cuda_libraries_alone_may_leave_the_library_path(workspace, files):
    files("site/nvidia/cu13/lib/libcublas.so.13", "site/nvidia/nccl/lib/libnccl.so.2", "driver/libcuda.so.1")
    files(
        "toolkit/libcublas.so.13",
        "toolkit/libnppc.so",
        "conda/libnccl.so.2",
        "conda/libcurl.so",
        "both/libcublas.so",
        "both/libcuda.so",
    )
    path = "driver:toolkit::conda:both:gone:site/nvidia/cu13/lib"
    found = toolkit.find_toolkit({"LD_LIBRARY_PATH": path}, [workspace.path / "site"])
    assert (found.shadowing, found.needed) == (("toolkit", "conda", "both"), ("conda", "both"))
    assert toolkit.find_toolkit({"LD_LIBRARY_PATH": path}, []).shadowing == ()
