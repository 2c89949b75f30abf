"""Rules that check the installed CUDA wheels against each other, the card and its driver."""

import os

from ...hardware.device import Vendor
from ...software.jax_plugins import jax_cuda, plugin_mismatch
from ...software.packages import version_numbers
from ..rule import Effect, Facts, label, rule

_INSTALL = "https://github.com/jax-ml/jax/blob/main/docs/installation.md"
# The oldest driver for each major CUDA version, and the oldest CUDA whose ptxas knows each compute capability.
_OLDEST_DRIVER = {12: 525, 13: 580}
_OLDEST_PTXAS = {"9.0": (11, 8), "10.0": (12, 8), "10.3": (12, 9), "12.0": (12, 8), "12.1": (12, 9)}


def _refuse_or_warn(facts: Facts, why: str) -> Effect:
    """A lane is sure to use JAX, so it is refused. A command may not use JAX, so it gets a warning."""
    return Effect(why, refuses=facts.is_lane)


@rule(
    when="JAX's CUDA plugin or its pjrt package has another version than jaxlib",
    does="refuses a lane on the machine that has the NVIDIA card, and otherwise warns",
    source=_INSTALL,
)
def cuda_plugin(facts: Facts) -> Effect | None:
    mismatch = plugin_mismatch(facts.software)
    # Only a probed card has a driver. A job for a card elsewhere may get other packages, and is planned again there.
    is_here = any(card.vendor == Vendor.NVIDIA and card.driver for card in facts.target.real_cards)
    return Effect(mismatch, refuses=facts.is_lane and is_here) if mismatch else None


@rule(
    when="JAX has the CUDA 13 plugin, and a card is below capability 7.5",
    does="refuses a lane, and warns a command",
    source=_INSTALL,
)
def cuda_card(facts: Facts) -> Effect | None:
    card = next((card for card in facts.target.real_cards if card.capability_in(below=(7, 5))), None)
    if card is None or jax_cuda(facts.software) != 13:
        return None
    return _refuse_or_warn(facts, f"JAX's CUDA 13 wheels cannot build code for {label(card)}. Install jax[cuda12].")


@rule(
    when="the driver is below 580 with JAX's CUDA 13 plugin, or below 525 with CUDA 12, and no `compat` folder is on "
    "the library path",
    does="refuses a lane, and warns a command",
    source=_INSTALL,
)
def cuda_driver(facts: Facts) -> Effect | None:
    cuda = jax_cuda(facts.software)
    if cuda is None or facts.target.vendor != Vendor.NVIDIA or "/compat" in facts.env.get("LD_LIBRARY_PATH", ""):
        return None
    driver = facts.target.real_cards[0].driver
    if driver is None or version_numbers(driver) >= (_OLDEST_DRIVER[cuda],):
        return None
    older = "install jax[cuda12], " if cuda == 13 else ""
    problem = f"JAX's CUDA {cuda} wheels need driver {_OLDEST_DRIVER[cuda]}, and this one is {driver}."
    fix = f"Update the driver, {older}or put NVIDIA's forward-compatibility package on LD_LIBRARY_PATH."
    return _refuse_or_warn(facts, f"{problem} {fix}")


@rule(
    when="JAX's ptxas wheel is older than the card: 10.0 and 12.0 need CUDA 12.8, and 10.3 and 12.1 need 12.9",
    does="warns",
    source="https://github.com/openxla/xla/issues/5932",
)
def old_ptxas(facts: Facts) -> Effect | None:
    version = facts.software.version("nvidia-cuda-nvcc-cu12") if jax_cuda(facts.software) == 12 else ()
    for card in facts.target.real_cards:
        if version and version < (needed := _OLDEST_PTXAS.get(card.arch, (0, 0))):
            return Effect(
                f"{label(card)} needs the ptxas of CUDA {needed[0]}.{needed[1]}, and JAX has an older one. "
                "Run `pip install --upgrade nvidia-cuda-nvcc-cu12`."
            )
    return None


@rule(
    when="cuDNN is 9.11 or later on a 7.0 card, or earlier on a 10.3 card",
    does="warns",
    source="https://github.com/patrick-kidger/equinox/issues/1166",
)
def cudnn_version(facts: Facts) -> Effect | None:
    version = facts.software.version(f"nvidia-cudnn-cu{jax_cuda(facts.software) or 12}")
    for card in facts.target.real_cards:
        if card.capability == (7, 0) and version >= (9, 11):
            return Effect(f"convolutions fail on {label(card)} with this cuDNN. Install 'nvidia-cudnn-cu12<9.11'.")
        if card.capability == (10, 3) and version and version < (9, 11):
            return Effect(f"cuDNN attention on {label(card)} needs cuDNN 9.11. Upgrade it, or use XLA attention.")
    return None


@rule(
    when="a folder on `LD_LIBRARY_PATH` has libraries that the CUDA wheels also have",
    does="drops the folder if it holds only CUDA's toolkit, cuDNN or NCCL, and otherwise warns",
    source="https://github.com/jax-ml/jax/issues/28929",
)
def library_path(facts: Facts) -> Effect | None:
    cuda = facts.software.cuda
    if not cuda.shadowing or facts.software.guessed or facts.target.vendor != Vendor.NVIDIA:
        return None
    why = f"the libraries in {', '.join(cuda.shadowing)} would be loaded in place of the CUDA wheels' own"
    if cuda.needed:
        why += f". If CUDA fails to load, take what the job does not need of {', '.join(cuda.needed)} off the path."
    entries = facts.env["LD_LIBRARY_PATH"].split(os.pathsep)
    kept = [entry for entry in entries if entry not in cuda.shadowing or entry in cuda.needed]
    return Effect(why, env={"LD_LIBRARY_PATH": os.pathsep.join(kept)} if kept != entries else {}, overrides_user=True)
