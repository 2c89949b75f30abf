"""The environment variables that sbatch reads as options."""

from collections.abc import Iterator, Mapping

# Options whose variable is SBATCH_ and their own name.
_WITH_A_VALUE = (
    *("account", "acctg-freq", "batch", "clusters", "constraint", "container", "core-spec", "cpus-per-gpu"),
    *("delay-boot", "distribution", "error", "export", "gpu-bind", "gpu-freq", "gpus", "gpus-per-node"),
    *("gpus-per-socket", "gpus-per-task", "gres", "gres-flags", "hint", "input", "job-name", "mem-bind", "mem-per-cpu"),
    *("mem-per-gpu", "network", "open-mode", "output", "partition", "profile", "qos", "reservation", "signal"),
    *("thread-spec", "threads-per-core", "tres-per-task", "wait-all-nodes", "wckey"),
)
_FLAGS = ("exclusive", "no-requeue", "overcommit", "requeue", "spread-job", "use-min-nodes", "wait")
OPTION_OF = {
    **{f"SBATCH_{name.upper().replace('-', '_')}": name for name in (*_WITH_A_VALUE, *_FLAGS)},
    "SBATCH_ARRAY_INX": "array",
    "SBATCH_MEM_PER_NODE": "mem",
    "SBATCH_TIMELIMIT": "time",
}


def options_in(environment: Mapping[str, str]) -> Iterator[tuple[str, str, str]]:
    """Each option that the environment sets, as its name, its value and the variable."""
    for variable, name in OPTION_OF.items():
        if (value := environment.get(variable)) is None:
            continue
        if name not in _FLAGS or (name == "exclusive" and value in ("user", "mcs", "topo")):
            yield from [(name, value, variable)] if value else []
        elif value.lower() in ("", "yes", name) or (value.isdecimal() and int(value)):
            yield name, "true", variable
