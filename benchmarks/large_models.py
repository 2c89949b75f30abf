"""What large models take of host memory, disk and arithmetic. It needs no GPU and no network.

    check     `launch check` for one H100, on the configs of Llama-3.1-70B and gpt-oss-20b. It needs the CUDA compiler.
    import    `model.import` on random weights at two depths, with what `launch check` predicts beside it
    experts   XLA's count of the operations in a gpt-oss-20b MLP, with the tokens routed and as lalamo applies it

It exits with 1 if a job does not fit or is over its limit, or if an import takes more memory than was predicted.
"""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from measuring import ROOT, launch_environment, measure_launch
from shapes import random_model
from task_reports import gib

from launcher.store.home import Home
from launcher.store.runs import Run, run_ids


class Job(NamedTuple):
    shape: str
    spec: str
    # The limits of each task.
    host_gib: int
    disk_gib: int
    overrides: tuple[str, ...] = ()


JOBS = [
    Job("LLAMA_70B", "large.yaml", 96, 200),
    Job("GPT_OSS_20B", "large.yaml", 48, 200),
    Job("GPT_OSS_20B", "yaqa.yaml", 48, 200, ("steps.calibrate.with.layer_groups=auto",)),
]
# A shape, and the numbers of layers that it is imported with.
IMPORTS = {"LLAMA_1B": (16, 48), "GPT_OSS_20B": (1, 2)}
MLP_TOKENS = 4, 2048


def write_config(folder: Path, shape: str) -> Path:
    sizes = getattr(random_model, shape)
    write = random_model.write_gpt_oss_config if "experts" in sizes else random_model.write_config
    return Path(write(folder, **sizes))


def check_job(job: Job, folder: Path) -> bool:
    model, text = write_config(folder / "model", job.shape), folder / "text.txt"
    text.write_text(random_model.made_up_text(0, 400_000))
    given = [str(ROOT / "configs" / job.spec), f"vars.model={model}", f"vars.data={text}", *job.overrides]
    checked = measure_launch(["check", *given, "--gpu=h100"], launch_environment(folder / "home"))
    print(f"\n== {job.shape}, {job.spec}", *job.overrides)
    tasks = checked.document.get("tasks", [])
    for task in tasks:
        device, host, disk = (gib(task[name]) for name in ("peak_mib", "host_mib", "disk_mib"))
        print(f"{task['id']}: {task['basis']}, fits {task['fits']}, card {device}, host {host}, disk {disk}")
        if remarks := list(filter(None, [task["reason"], task["chosen"], *task["remedies"]])):
            print(" ", *remarks)
    return checked.exit_status == 0 and all(
        task["fits"] and task["host_mib"] < 1024 * job.host_gib and task["disk_mib"] < 1024 * job.disk_gib
        for task in tasks
    )


def import_model(shape: str, layers: int, folder: Path) -> bool:
    model = random_model.write_large_model(folder / "model", **getattr(random_model, shape) | {"layers": layers})
    (spec := folder / "import.yaml").write_text("steps: {import: {lane: model.import, with: {model: model}}}")
    given, env = [str(spec), f"steps.import.with.model={model}", "--gpu=none"], launch_environment(folder / "home")
    if measure_launch(["run", *given], env).exit_status:
        return False
    (predicted,), home = measure_launch(["check", *given], env).document["tasks"], Home(folder / "home")
    status = Run(home, *run_ids(home)).status("import")
    print(
        f"{shape}, {layers} layers: {status.seconds:.1f} s, host {gib(status.host_mib)} and by check "
        f"{gib(predicted['host_mib'])}, disk {gib(float(status.metrics['size_mib']))} and by check "
        f"{gib(predicted['disk_mib'])}"
    )
    return bool(status.host_mib <= predicted["host_mib"])


def count_operations(folder: Path) -> bool:
    import lalamo  # noqa: F401 (it has to come before jax)

    # isort: split
    import jax

    from launcher_jobs.model.forward import Activations, Network, activation_dtype, forward_config, keychain
    from launcher_jobs.model.halves import split_layer
    from launcher_jobs.model.loading import abstract_decoder, placeholder_model
    from launcher_jobs.runtime.mesh import on_host

    def routed(block: Any, hidden: jax.Array) -> Any:
        return block(Activations(hidden, {}), None).hidden

    def stock(block: Any, hidden: jax.Array) -> Any:
        config, layer = forward_config().transformer_forward_pass_config, block.module
        return layer(hidden, None, forward_pass_config=config, keychain=keychain(layer.sharding_config)).outputs

    sizes, decoder = random_model.GPT_OSS_20B, placeholder_model(write_config(folder / "model", "GPT_OSS_20B")).decoder
    with on_host() as host:
        _, mlp = split_layer(Network.of(abstract_decoder(decoder.config, host)).blocks[0])
        sharding = host.make_sharding((None,) * 3)
        hidden = jax.ShapeDtypeStruct((*MLP_TOKENS, sizes["hidden"]), activation_dtype(), sharding=sharding)
        counted = {
            name: jax.jit(function).lower(mlp, hidden).compile().cost_analysis()["flops"]
            for name, function in {"routed": routed, "lalamo": stock}.items()
        }
    per_expert = 6 * MLP_TOKENS[0] * MLP_TOKENS[1] * sizes["hidden"] * sizes["mlp"]
    by_formula = {"every expert": sizes["experts"] * per_expert, "active experts": sizes["active"] * per_expert}
    print("XLA counts the body of a loop once, so the last two figures come from the matrices' shapes.")
    for name, flops in (counted | by_formula).items():
        print(f"{name}: {flops / 1e12:.2f} TFLOP")
    return bool(counted["routed"] < by_formula["every expert"] / 2)


def main() -> None:
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=("check", "import", "experts"))
    parser.add_argument("--shape", choices=("LLAMA_1B", "LLAMA_70B", "GPT_OSS_20B"), help="by default all the mode's")
    options = parser.parse_args()
    cases: list[tuple[str, Any]] = {
        "check": [(job.shape, partial(check_job, job)) for job in JOBS],
        "import": [(name, partial(import_model, name, layers)) for name in IMPORTS for layers in IMPORTS[name]],
        "experts": [("GPT_OSS_20B", count_operations)],
    }[options.mode]
    if not (chosen := [measure for shape, measure in cases if options.shape in (None, shape)]):
        parser.error(f"{options.mode} has no case with the shape {options.shape}")
    outcomes = []
    for measure in chosen:
        with tempfile.TemporaryDirectory() as scratch:
            outcomes.append(measure(Path(scratch)))
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
