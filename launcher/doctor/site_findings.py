"""Turns what the doctor's job saw on a node into findings, each problem with its fix."""

import sys
from collections.abc import Iterator
from pathlib import Path

from ..hardware.catalog import find_cards
from ..hardware.target import GpuRequest, Target, describe_devices
from .finding import Finding, Verdict
from .on_node import Observations, versions

# The main job's cache takes several gigabytes.
_LOW_SPACE_MIB = 10 * 1024
_REFUSING_STATUSES = (403, 407)


def node_findings(seen: Observations, endpoint: str, shared_folder: Path | None) -> Iterator[Finding]:
    """`shared_folder` is None on a backend with a file system of its own."""
    yield _folder(seen, shared_folder)
    yield _locks(seen, shared_folder)
    yield _python(seen, shares_files=shared_folder is not None)
    yield _network(seen, endpoint)


def _folder(seen: Observations, shared_folder: Path | None) -> Finding:
    detail = f"the job read and wrote {shared_folder or 'the volume'}, which has {seen.free_mib // 1024} GiB free"
    if shared_folder and seen.free_mib < _LOW_SPACE_MIB:
        fix = "Free some with `launch gc`, or set LAUNCH_HOME to a shared folder with more."
        return Finding("shared folder", Verdict.WARNING, f"{detail}. {fix}")
    return Finding("shared folder", Verdict.OK, detail)


def _locks(seen: Observations, shared_folder: Path | None) -> Finding:
    if shared_folder is None:
        return Finding("locks", Verdict.NO, "this backend uses none, so two runs may compute the same task")
    if seen.lock_holds:
        return Finding("locks", Verdict.OK, "a lock that was held here kept the job out")
    problem = seen.lock_error or (
        "the job took a lock that was held here, so two runs could write one output. Mount the folder with locks "
        "that span nodes (not NFS's `nolock` or Lustre's `localflock`), or set LAUNCH_HOME to a folder that has them."
    )
    return Finding("locks", Verdict.PROBLEM, problem)


def _python(seen: Observations, *, shares_files: bool) -> Finding:
    detail = f"{seen.python}: {', '.join(f'{name} {version}' for name, version in seen.versions.items())}"
    if not shares_files:
        return Finding("python", Verdict.OK, detail)
    if differing := [f"{name} {here}" for name, here in versions().items() if seen.versions.get(name) != here]:
        fix = f"Install {sys.prefix} in a shared folder, and look for a PYTHONPATH that the site's `setup` sets."
        return Finding("python", Verdict.PROBLEM, f"{detail}, but this machine has {', '.join(differing)}. {fix}")
    if seen.python_on_path is None:
        fix = "Activate an environment before you submit, or in the site's `setup`."
        return Finding("python", Verdict.WARNING, f"{detail}. A command finds no `python` on PATH. {fix}")
    return Finding("python", Verdict.OK, f"{detail}. A command's `python` is {seen.python_on_path}")


def _network(seen: Observations, endpoint: str) -> Finding:
    status = seen.hub_status
    if status is not None and status < 500 and status not in _REFUSING_STATUSES:
        return Finding("network", Verdict.OK, f"the job reached the hub at {endpoint}")
    return Finding(
        "network",
        Verdict.WARNING,
        f"the job cannot reach the hub at {endpoint} ({seen.hub_error or f'HTTP {status}'}), and so can download "
        "nothing. Give it a proxy in HTTPS_PROXY or a mirror in HF_ENDPOINT, or download what it needs beforehand.",
    )


def card_finding(asked: GpuRequest, target: Target) -> Finding:
    """`target` is what the worker found on the node."""
    if asked.count == 0:
        return Finding("card", Verdict.NO, "none was asked for. Pass --gpu CARD to try one.")
    if not (cards := target.real_cards):
        fix = "Check that the site has such cards, and that `nvidia-smi` or its like is on a job's PATH."
        return Finding("card", Verdict.PROBLEM, f"the job asked for {asked}, and saw no GPU. {fix}")
    got = f"{describe_devices(cards)} with {cards[0].memory_mib} MiB, driver {cards[0].driver}"
    if len(asked.matching(cards)) >= asked.count:
        return Finding("card", Verdict.OK, got)
    least_mib = min((card.device.memory_mib or 0 for card in find_cards(asked.card)), default=0)
    is_smaller = any((card.memory_mib or 0) < least_mib for card in cards)
    return Finding(
        "card",
        Verdict.PROBLEM if is_smaller else Verdict.WARNING,
        f"the job asked for {asked}, and got {got}. `launch check` would judge the wrong card. "
        "Name the exact card with --gpu, or on Slurm correct the site's `cards` or `partition`.",
    )
