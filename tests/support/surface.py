"""What a program can rely on: flags, spec keys, lane settings, JSON keys, exit statuses and Python names.

`python surface.py > tests/stored/VERSION/surface.json` records a release. It uses only what the manual documents, so
the same file describes every later release too, and test_released.py compares the two.
"""

import dataclasses
import enum
import inspect
import json
import pkgutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from workspaces import T4, Workspace

from launcher import api, lane
from launcher.cli import launch

# Queued jobs, stored runs and users' plug-ins name these.
ENTRY_POINTS = (
    "launcher.cli:main",
    "launcher.backends:Backend",
    "launcher.backends:Activity",
    "launcher.backends:claim",
    "launcher.backends:is_claimed",
    "launcher.errors:LaunchError",
    "launcher.errors:Refusal",
    "launcher.worker.worker:Worker",
    "launcher.worker.allocation:Allocation",
    "launcher.backends.local:LocalBackend",
    "launcher.backends.slurm:SlurmBackend",
    "launcher.backends.slurm.job:work",
    "launcher.backends.modal:ModalBackend",
    "launcher.backends.modal.container:work",
    "launcher.backends.modal.container:coordinate",
)
EVERY_REWRITE = {
    "lalamo": {"activation_dtype": "float32", "attention": "xla"},
    "lanes": {"attention": "xla", "kernels": "xla"},
    "torch": {
        "matmul_tf32": False, "cudnn_tf32": False, "fp16_reduction": False, "bf16_reduction": False,
        "math_attention_reduction": False, "blas": "cublas", "linalg": "magma", "cufft_plan_cache_size": 1,
        "flash_attention": False, "memory_efficient_attention": True, "math_attention": True, "cudnn_attention": False,
    },
    "triton": {"allocator": True},
}  # fmt: skip
EVERY_CONDITION = {
    "card": ["t4"], "vendor": "nvidia", "family": "hopper", "arch": "7.5", "capability": "<8.0", "memory_mib": ">1",
    "multiprocessors": ">1", "shared_memory": ">1", "driver": ">1", "devices": "1", "arm_host": False,
    "packages": {"jax": "*"}, "env": {"A": "1"},
}  # fmt: skip
EVERY_OPTION = {
    "resources": {
        "gpu": "t4", "parallel": "data", "cpu_fallback": True, "cpus": 1, "memory": "1G", "time": "1h", "grace": "5s",
        "shared_memory": 1024, "nodes": 1,
    },
    "env": {"A": "1"},
    "retry": {"failed": 1, "oom": 1, "timeout": 1, "preempted": 1, "lost": 1},
    "secrets": ["TOKEN"],
    "python": "python",
    "rewrites": EVERY_REWRITE,
    "rules": {
        "disable": ["tf32"],
        "add": {
            "mine": {
                "why": "a reason", "source": "a page", "when": EVERY_CONDITION, "env": {"B": "1"},
                "xla_flags": "--xla_gpu_autotune_level=2", "rewrites": {"lalamo": {"attention": "xla"}}, "refuse": False,
            }
        },
    },
}  # fmt: skip
EVERY_SPEC_KEY = {
    "name": "every", "extends": "base.yaml", "vars": {"word": "a"}, "sweep": {"vars.word": ["a", "b"]}, **EVERY_OPTION,
    "steps": {
        "first": {"command": ["echo", "${vars.word}", "${oc.env:PATH}"], "shards": 2, "cache": True, "inputs": ["base.yaml"]},
        "second": {"command": ["echo", "${output:first}"], "needs": ["first"], **EVERY_OPTION},
        "third": {"lane": "model.import", "with": {"model": "${output:second}"}},
    },
}  # fmt: skip
EVERY_SITE_KEY = {
    "cards": {
        "mine": {
            "vendor": "nvidia", "arch": 8.9, "memory_mib": 1024, "multiprocessors": 1, "shared_memory": 1024, "tflops": 1,
            "unified_memory": False, "aliases": ["own"], "reported_as": ["My Card"], "modal": "L4",
        }
    },
    "prices": {"t4": 1, "cpu": 1},
    "rules": {"disable": ["tma"]},
    "sites": {
        "cluster": {
            "backend": "slurm", "partition": ["gpu"], "account": "lab", "qos": "high", "setup": ["true"], "prices": {"t4": 2},
            "sbatch": {"exclusive": True}, "cards": {"gpu": "t4"}, "max_time": "2h", "max_parallel": 2,
        },
        "cloud": {
            "backend": "modal", "environment": "main", "volume": "v", "mount": "/v", "image": "debian", "apt": ["git"],
            "pip": ["six"], "secrets": {"TOKEN": "token"}, "max_time": "2h", "max_parallel": 2,
        },
    },
}  # fmt: skip
FAILING = """
    vars: {word: a}
    resources: {gpu: t4}
    steps:
      good: {command: [sh, -c, 'echo {\\"score\\": 1} > $LAUNCH_OUTPUT/metrics.json # ${vars.word}']}
      bad: {command: [sh, -c, 'echo No space left on device; exit 1']}
"""
# In this order, in one folder. RUN stands for the first run's id.
COMMANDS = (
    *(f"plan every.yaml --on {place} --json" for place in ("local", "cluster", "cloud")),
    "run failing.yaml --json",
    "run failing.yaml steps.bad=null vars.word=b --max-cost 100 --no-check --json",
    *(f"{verb} RUN --json" for verb in ("status", "resume", "cancel", "logs", "fetch", "report")),
    "report RUN RUN2 --json",
    "gc RUN --json",
    "check failing.yaml --json",
    "exec --dry-run --json --gpu t4 -- true",
    "devices --json",
    "rules --gpu t4 --json",
    "lanes --json",
    "doctor --json --python bare/bin/python",
    "run failing.yaml stesp=1 --json",
    "run failing.yaml --gpu h100 --json",
    "run --no-such-flag",
    "exec -- bin/missing",
    "exec -- ./failing.yaml",
    "exec -- false",
)


def flags():
    found = []
    for verb in launch.list_commands(None):
        found.append(verb)
        for parameter in launch.get_command(None, verb).params:
            takes = "alone" if getattr(parameter, "is_flag", False) else "with a value"
            names = [*parameter.opts, *parameter.secondary_opts]
            found += [f"{verb} {name} {takes}" for name in names if name.startswith("-")]
    return found


def parameters(function):
    """Each with its place if it can be given by place, and whether it must be given."""
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        by_place = f" at {place}" if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD) else ""
        is_required = each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        yield each.name + by_place, is_required


def python_names():
    """All names and parameters, and then what a caller must pass and a subclass must define."""
    public = [f"{module.__name__}:{name}" for module in (api, lane) for name in module.__all__]
    names, required = [], []

    def add_function(name, function):
        for parameter, is_required in parameters(function):
            names.append(f"{name}({parameter})")
            required.extend([f"{name}({parameter})"] * is_required)

    for name in (*public, *ENTRY_POINTS):
        value = pkgutil.resolve_name(name)
        names.append(name)
        if inspect.isfunction(value):
            add_function(name, value)
        elif isinstance(value, enum.EnumType):
            names += [f"{name}.{member.name} = {member.value}" for member in value]
        elif inspect.isclass(value):
            required += [f"{name}.{method} is abstract" for method in getattr(value, "__abstractmethods__", ())]
            if dataclasses.is_dataclass(value):
                names += [f"{name}.{field.name}" for field in dataclasses.fields(value)]
            for attribute, member in inspect.getmembers(value):
                if attribute == "__init__" or not attribute.startswith("_"):
                    names.append(f"{name}.{attribute}")
                    if inspect.isfunction(member):
                        add_function(f"{name}.{attribute}", member)
    return sorted(set(names)), sorted(set(required))


def key_paths(document, path=""):
    if isinstance(document, list):
        return {found for item in document for found in key_paths(item, f"{path}[]")}
    # The keys of `env` depend on the machine.
    if isinstance(document, dict) and not path.endswith(".env"):
        return {path} | {found for key, item in document.items() for found in key_paths(item, f"{path}.{key}")}
    return {path}


def behaviour(workspace):
    """Each command's exit status and JSON keys, and each lane's settings."""
    workspace.fake_gpus(T4)
    venv.create(workspace.path / "bare", symlinks=True)
    workspace.env["TOKEN"] = "a-secret-value"
    workspace.write("base.yaml", "vars: {word: base}")
    workspace.write("every.yaml", json.dumps(EVERY_SPEC_KEY))
    workspace.write("launch-site.yaml", json.dumps(EVERY_SITE_KEY))
    workspace.write("failing.yaml", FAILING)
    statuses, keys, runs, documents = [], [], [], {}
    for command in COMMANDS:
        words = [{"RUN": runs[:1], "RUN2": runs[1:2]}.get(word, [word])[0] for word in command.split()]
        result = subprocess.run(
            [*workspace.program, *words], cwd=workspace.path, env=workspace.env, capture_output=True
        )
        statuses.append(f"{command}: {result.returncode}")
        if "--json" in words:
            documents[command] = document = json.loads(result.stdout)
            keys += [f"{command}: {path}" for path in sorted(key_paths(document) - {""})]
            runs += [document["run"]] if words[0] == "run" and "run" in document else []
    lanes = documents["lanes --json"]["lanes"]
    settings = [(f"{each['name']} {setting['name']}", setting) for each in lanes for setting in each["settings"]]
    return {
        "exit statuses": statuses,
        "JSON keys": keys,
        "lane settings": [
            f"{name} takes {kind}" for name, setting in settings for kind in setting["type"].split(" or ")
        ],
        "required lane settings": [name for name, setting in settings if setting["required"]],
    }


def surface(workspace):
    names, required = python_names()
    return {"flags": flags(), "Python names": names, "required Python parameters": required, **behaviour(workspace)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Workspace(Path(folder)) as workspace:
        json.dump(surface(workspace), sys.stdout, indent=0)
