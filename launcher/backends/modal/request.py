"""What is asked of Modal. Its client checks neither a GPU's name nor a time limit, so both are checked here."""

import math
import sys
from collections.abc import Sequence

from ...base.errors import Refusal
from ...base.frozen import frozen_kw_only
from ...hardware.catalog import cards, find_cards
from ...hardware.target import ANY_CARD, GpuRequest
from ...spec.schema import Resources, Task
from ..installing import pinned_requirements
from .settings import Settings

LONGEST_SECONDS = 24 * 3600
# From telling a container that it is preempted until killing it.
NOTICE_SECONDS = 30
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
DEBIAN = "debian_slim"

# Each of these may be served by either of two cards.
_LOOSE_NAMES = ("A100", "H100", "B200+")
# By card, the name under which Modal now offers it.
RENAMED = {"a10g": "A10"}
_MOST_CARDS = 8
_FEWER_CARDS = {"A10": 4}
# For the container to start its worker, and to commit the volume.
_MARGIN_SECONDS = 120


@frozen_kw_only
class FunctionRequest:
    gpu: str | None
    cpu: int | None
    memory: int | None
    timeout: int
    secrets: tuple[str, ...]
    # When the worker stops its child, so that a checkpoint is on the volume before the timeout.
    stop_after: float
    # The step's own, in place of the site's.
    image: str | None = None


@frozen_kw_only
class ImageRequest:
    base: str
    python: str
    apt: tuple[str, ...]
    pip: list[str]


def gpu_name(request: GpuRequest) -> str:
    if request.share < 1:
        raise Refusal(f"the job asks for {request}, and Modal gives only whole cards. Pass --gpu {request.card}.")
    if request.card.upper() in _LOOSE_NAMES:
        name = request.card.upper()
    elif request.card.lower() in RENAMED:
        name = RENAMED[request.card.lower()]
    elif request.card == ANY_CARD:
        name = "T4"
    elif not (name := next((card.modal for card in find_cards(request.card) if card.modal), "")):
        offered = ", ".join(card.id for card in cards() if card.modal)
        raise Refusal(f"Modal has no {request.card}. Pass --gpu one of {offered}, or b200+ for a B200 or a B300.")
    if request.count > (most := _FEWER_CARDS.get(name, _MOST_CARDS)):
        raise Refusal(f"a Modal container has at most {most} x {name}. Pass --gpu {request.card}:{most} or fewer.")
    return name


def longest_seconds(settings: Settings) -> float:
    if settings.max_time and settings.max_time.seconds > LONGEST_SECONDS:
        raise Refusal("the site's max_time is more than Modal's 24 hours. Remove it: a longer task continues anyway.")
    return settings.max_time.seconds if settings.max_time else LONGEST_SECONDS


def function_request(
    resources: Resources, secrets: tuple[str, ...], settings: Settings, image: str | None = None
) -> FunctionRequest:
    if resources.nodes > 1:
        raise Refusal(f"the job asks for {resources.nodes} nodes, and a Modal task has one. Set resources.nodes=1.")
    longest, gpu = longest_seconds(settings), resources.gpu
    reserve = min(resources.grace.seconds + _MARGIN_SECONDS, longest / 2)
    timeout = min(longest, resources.time.seconds + reserve + _MARGIN_SECONDS if resources.time else math.inf)
    return FunctionRequest(
        gpu=f"{gpu_name(gpu)}:{gpu.count}".removesuffix(":1") if gpu.count else None,
        cpu=resources.cpus,
        memory=resources.memory.mib if resources.memory else None,
        # Modal's shortest is ten seconds.
        timeout=max(10, math.ceil(timeout)),
        secrets=secrets,
        stop_after=timeout - reserve,
        image=image and image.removeprefix("docker://"),
    )


def image_request(base: str | None, tasks: Sequence[Task], settings: Settings) -> ImageRequest:
    """The run's image, or the one on a step's own `base`, which gets only what the worker needs."""
    if base:
        return ImageRequest(base=base, python=PYTHON, apt=(), pip=pinned_requirements(()))
    # Every card and driver of Modal's is new enough for CUDA 13.
    has_cards = any(task.lane and task.options.resources.gpu.count for task in tasks)
    pinned = pinned_requirements({task.lane for task in tasks if task.lane}, cuda=13 if has_cards else None)
    return ImageRequest(base=settings.image or DEBIAN, python=PYTHON, apt=settings.apt, pip=[*pinned, *settings.pip])
