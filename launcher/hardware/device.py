"""The facts about one accelerator."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Device:
    name: str
    vendor: str = "nvidia"
    arch: str
    # None where the card shares the host's memory.
    memory_mib: int | None
    # A card from the catalog has neither. `selector` picks the card in CUDA_VISIBLE_DEVICES.
    uuid: str | None = None
    selector: str | None = None

    @property
    def capability(self) -> tuple[int, int]:
        major, minor = self.arch.split(".")
        return int(major), int(minor)
