import os

# Tests that compute in this process get two CPU devices, also on a machine with a GPU.
os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2", LAUNCH_SITE=os.devnull)
# A tiny model takes far longer to compile than to run.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
# Its idle threads spin, on cores that other tests need.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

import environments
import pytest
import quick
from containers import build_image
from hypothesis import settings
from random_model import TINY, write_random_model
from sites import Site
from slurm_cluster import running_cluster
from ssh_server import running_box
from workspaces import Workspace

from launcher.child.collector import spare_old_objects

spare_old_objects()
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    Workspace.compilation_cache = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "compiled"
    return Workspace.compilation_cache


@pytest.fixture
def workspace(tmp_path):
    with Workspace(tmp_path) as workspace:
        yield workspace


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help=f"leave out {quick.LEFT_OUT}")


def pytest_terminal_summary(terminalreporter, config):
    if config.getoption("quick"):
        terminalreporter.write_line(f"--quick left out {quick.LEFT_OUT}.")


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        config.hook.pytest_deselected(items=[item for item in items if quick.is_left_out(item)])
        items[:] = [item for item in items if not quick.is_left_out(item)]
    # The longest files go first, so that no core is left with one of them at the end.
    longest = (
        "test_smollm2.py",
        "test_pipeline.py",
        "test_remote_lanes.py",
        "test_slurm.py",
        "test_check.py",
        "test_layouts.py",
        "test_install.py",
        "test_tutorials.py",
    )
    items.sort(key=lambda item: item.path.name not in longest)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"no test may be skipped in CI: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return write_random_model(tmp_path_factory.mktemp("tiny") / "tiny model", **TINY)


@pytest.fixture(scope="session")
def torch_python():
    return environments.torch()


@pytest.fixture(scope="session")
def llama_cpp():
    return environments.llama_cpp() or pytest.skip(
        "llama.cpp comes from conda-forge: install micromamba, mamba or conda"
    )


@pytest.fixture(scope="session")
def apptainer():
    return environments.apptainer() or pytest.skip(
        "Apptainer comes from conda-forge: install micromamba, mamba or conda"
    )


@pytest.fixture(scope="session")
def image_file(tmp_path_factory, apptainer):
    return build_image(tmp_path_factory.mktemp("image"), apptainer)


@pytest.fixture
def image(workspace, apptainer, image_file):
    """The path of an image, with Apptainer on the workspace's PATH."""
    workspace.write("bin/apptainer", f'#!/bin/sh\nPATH={apptainer}:$PATH exec {apptainer}/apptainer "$@"\n').chmod(
        0o755
    )
    return str(image_file)


@pytest.fixture(scope="session")
def old_jax_python():
    return environments.old_jax()


@pytest.fixture(scope="session")
def mismatched_jax(tmp_path_factory):
    return environments.mismatched_jax(tmp_path_factory.mktemp("mismatched"))


@pytest.fixture(scope="session")
def cluster():
    with running_cluster() as cluster:
        yield cluster


@pytest.fixture
def slurm(workspace, cluster):
    workspace.env |= cluster.env
    yield Site(workspace, "slurm", cluster)
    cluster.drain()


@pytest.fixture
def modal(workspace, tmp_path_factory):
    from modal_server import modal_for

    with modal_for(workspace, tmp_path_factory.mktemp("modal") / "server") as service:
        yield Site(workspace, "modal", service, mount=str(service.volume))
        workspace.cancel_all()


@pytest.fixture
def box(workspace, tmp_path_factory):
    with running_box(workspace, tmp_path_factory.mktemp("box")) as box:
        yield box


@pytest.fixture
def ssh(workspace, box):
    return Site(workspace, "ssh", box, **box.settings)


@pytest.fixture
def login_node(workspace, cluster, box):
    """Slurm from a laptop, on which Slurm's own programs reach no cluster."""
    box.write_profile(**cluster.env)
    yield Site(workspace, "login_node", box, backend="slurm", **box.settings)
    box.relay.mend()
    workspace.cancel_all()
    cluster.drain()
