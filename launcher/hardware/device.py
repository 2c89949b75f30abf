"""The facts about one accelerator."""

import re
from enum import StrEnum

from ..base.frozen import frozen_kw_only


class Vendor(StrEnum):
    NVIDIA = "nvidia"
    AMD = "amd"
    INTEL = "intel"
    HUAWEI = "huawei"


class Family(StrEnum):
    """Groups of cards that a rule can name. A card may be in several."""

    HOPPER = "hopper"
    SM100 = "sm100"
    SM120 = "sm120"
    BLACKWELL = "blackwell"
    ARC_A = "arc-a"


@frozen_kw_only
class Device:
    """One accelerator. A fact that neither the probe nor the catalog gives is None."""

    name: str
    vendor: Vendor = Vendor.NVIDIA
    # "7.5" for NVIDIA, "gfx942" for AMD.
    arch: str
    memory_mib: int | None
    # The card shares the host's memory.
    unified_memory: bool = False
    multiprocessors: int | None = None
    # The most shared memory, in bytes, that a kernel can request.
    shared_memory: int | None = None
    # The profile of a MIG slice, as in "3g.40gb".
    mig: str | None = None
    # Only a probed card has these. `selector` is its entry in a variable such as CUDA_VISIBLE_DEVICES.
    driver: str | None = None
    uuid: str | None = None
    selector: str | None = None

    @property
    def capability(self) -> tuple[int, int] | None:
        """NVIDIA's compute capability. Higher does not always mean more: 12.0 has less shared memory than 8.0."""
        major, _, minor = self.arch.partition(".")
        return (int(major), int(minor)) if self.vendor == Vendor.NVIDIA else None

    def capability_in(self, lowest: tuple[int, int] = (0, 0), below: tuple[int, int] = (999, 0)) -> bool:
        return self.capability is not None and lowest <= self.capability < below

    @property
    def families(self) -> tuple[Family, ...]:
        major = self.capability and self.capability[0]
        members = {
            Family.HOPPER: major == 9,
            Family.SM100: major == 10,
            Family.SM120: self.capability == (12, 0),
            Family.BLACKWELL: major in (10, 12),
            Family.ARC_A: self.vendor == Vendor.INTEL and re.search(r"\bArc\b.*\bA\d", self.name),
        }
        return tuple(family for family, is_member in members.items() if is_member)

    @property
    def has_tf32(self) -> bool:
        return self.capability_in((8, 0))

    @property
    def has_tma(self) -> bool:
        return self.capability_in((9, 0)) or self.arch == "gfx1250"
