"""Lanes called in this process, where the card's rewrites are stood in for by float32 activations and XLA attention."""

import itertools
from contextlib import nullcontext

import lalamo  # noqa: F401 (it has to come before jax)

# isort: split
import jax
import pytest
from lalamo.modules import embedding, token_mixer
from random_model import made_up_text

from launcher.hooks._launch_hooks import for_lalamo
from launcher.lane import Context
from launcher.plugins import load_lane
from launcher_jobs.model.lazy import in_memory
from launcher_jobs.model.loading import load_model
from launcher_jobs.model.placement import on_devices
from launcher_jobs.runtime.mesh import device_sharding

for_lalamo._activation_dtype("float32", embedding)
for_lalamo._attention("xla", token_mixer)


@pytest.fixture(scope="session")
def run_lane(tmp_path_factory):
    numbers = itertools.count()

    def run(name, context=None, merge=None, **given):
        lane = load_lane(name)
        settings = lane.prepare(lane.settings(**given))
        context = Context(**({"output": tmp_path_factory.mktemp(f"output{next(numbers)}-")} | (context or {})))
        with (
            nullcontext() if context.parallel == "replicated" else jax.set_mesh(device_sharding(context.parallel).mesh)
        ):
            metrics = lane.merge(settings, merge, context) if merge else lane.run(settings, context)
        return context.output, metrics

    return run


@pytest.fixture(scope="session")
def texts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("texts")
    for seed, name in enumerate(("train.txt", "test.txt"), start=1):
        (folder / name).write_text(made_up_text(seed, 3000))
    return folder


@pytest.fixture(scope="session")
def imported(run_lane, tiny_folder):
    return run_lane("model.import", model=tiny_folder)[0]


@pytest.fixture(scope="session")
def model(imported):
    return in_memory(load_model(imported))


@pytest.fixture(scope="session")
def network(model, tmp_path_factory):
    return on_devices(model, Context(output=tmp_path_factory.getbasetemp()))


@pytest.fixture(scope="session")
def sketch(run_lane, imported, texts):
    return run_lane("yaqa.calibrate", model=imported, data=texts / "train.txt", samples=32, tokens=32)[0]


@pytest.fixture(scope="session")
def quantized(run_lane, imported, sketch):
    return run_lane("quantize", model=imported, sketch=sketch)[0]


@pytest.fixture(scope="session")
def dataset(run_lane, imported, texts):
    return run_lane("qad.dataset", model=imported, data=texts / "train.txt", samples=48, tokens=32, batch_size=16)[0]


@pytest.fixture(scope="session", autouse=True)
def inside_the_mesh(compilation_cache):
    """What the mesh rule does for a child with this process's two devices."""
    jax.config.update("jax_compilation_cache_dir", str(compilation_cache))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    with jax.set_mesh(device_sharding("replicated").mesh):
        yield
