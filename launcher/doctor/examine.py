"""Runs the doctor's checks in order: cards, Python, rules, libraries, nvcc and backends."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from ..base.errors import LaunchError
from ..base.programs import ProbeError
from ..hardware.device import Device, Vendor
from ..hardware.probes.detect import probe_vendor
from ..hardware.target import GpuRequest, describe_devices, target_here
from ..rules.custom import with_site_rules
from ..rules.here import check_flags, plan_here, software_for
from ..rules.plan import Plan
from ..software.interpreter import default_interpreter
from ..software.jax_plugins import jax_cuda
from ..software.packages import Software
from ..spec.schema import Options
from .backends import check_modal, check_slurm
from .finding import Finding, Verdict
from .libraries import try_libraries

_SHOWN_PACKAGES = ("jax", "jaxlib", "jax-cuda12-plugin", "jax-cuda13-plugin", "lalamo", "torch", "triton", "tilelang")
# These rules are reported together, as the check "wheels".
_WHEEL_RULES = ("cuda-plugin", "cuda-card", "cuda-driver")


def examine(options: Options, gpu: GpuRequest | None, inherited: Mapping[str, str]) -> Iterator[Finding]:
    devices: list[Device] = []
    yield from _probe_cards(devices, inherited)
    target = target_here(gpu, devices)
    options = with_site_rules(replace(options, python=options.python or default_interpreter(inherited)))
    software = software_for((), options, target, inherited)
    versions = [f"{name} {software.packages[name]}" for name in _SHOWN_PACKAGES if name in software.packages]
    if software.python is None:
        yield Finding("python", Verdict.NO, "there is none on PATH. Name one with --python.")
    else:
        yield Finding("python", Verdict.OK, f"{software.python.path}: {', '.join(versions) or 'no JAX or PyTorch'}")
    try:
        plan = plan_here(options, target, software, inherited)
        check_flags(plan, options, software, inherited)
    except LaunchError as error:
        yield Finding("settings", Verdict.PROBLEM, str(error))
    else:
        yield from _rule_findings(plan, software)
        yield from try_libraries(plan, software, inherited)
    nvcc = software.cuda.nvcc
    absent = "not under CUDA_HOME, CUDA_PATH or /usr/local/cuda, on PATH, or in a CUDA 13 wheel"
    yield Finding("nvcc", Verdict.OK if nvcc else Verdict.NO, nvcc or absent)
    yield check_slurm(inherited)
    yield check_modal(inherited)


def _probe_cards(found: list[Device], inherited: Mapping[str, str]) -> Iterator[Finding]:
    """Runs every vendor's probe, even after one has failed, and appends the cards to `found`."""
    has_failed = False
    for vendor in Vendor:
        try:
            cards = probe_vendor(vendor, inherited)
        except ProbeError as error:
            has_failed = True
            yield Finding("cards", Verdict.WARNING if found else Verdict.PROBLEM, str(error))
            continue
        if cards:
            found += cards
            driver = f", driver {cards[0].driver}" if cards[0].driver else ""
            yield Finding("cards", Verdict.OK, describe_devices(cards) + driver)
    if not found and not has_failed:
        yield Finding("cards", Verdict.NO, "no GPU is visible")


def _rule_findings(plan: Plan, software: Software) -> Iterator[Finding]:
    """Reports on the CUDA wheels and the library path, and then every other rule's warning or refusal."""
    why_by_rule = {reason.id: reason.why for reason in (*plan.rules, *plan.warnings, *plan.refusals)}
    cuda, cards = jax_cuda(software), plan.target.real_cards
    if problems := [why_by_rule[rule] for rule in _WHEEL_RULES if rule in why_by_rule]:
        yield Finding("wheels", Verdict.PROBLEM, " ".join(problems))
    elif plan.target.vendor == Vendor.NVIDIA and cuda:
        yield Finding("wheels", Verdict.OK, f"JAX's CUDA {cuda} wheels suit the card and driver {cards[0].driver}")
    elif plan.target.vendor == Vendor.NVIDIA and software.version("jax"):
        yield Finding("wheels", Verdict.PROBLEM, "JAX has no CUDA plugin. Install jax[cuda13] or jax[cuda12].")
    if shadowing := software.cuda.shadowing:
        detail = why_by_rule.get("library-path", f"{', '.join(shadowing)} would hide the CUDA wheels' libraries")
        yield Finding("library path", Verdict.WARNING, detail)
    else:
        yield Finding("library path", Verdict.OK, "nothing on LD_LIBRARY_PATH hides a CUDA wheel's libraries")
    for verdict, reasons in ((Verdict.WARNING, plan.warnings), (Verdict.PROBLEM, plan.refusals)):
        for reason in reasons:
            if reason.id not in (*_WHEEL_RULES, "library-path"):
                yield Finding(reason.id, verdict, reason.why)
