"""Intel cards, through xpu-smi. A card with several tiles is that many devices, as Level Zero shows it by default."""

import json
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...base.programs import ask, reading
from ..device import Device, Vendor
from .masks import MASKS, visible


def probe(environment: Mapping[str, str], timeout: float) -> Sequence[Device]:
    if not shutil.which("xpu-smi", path=environment.get("PATH")):
        return ()
    with reading(ask(["xpu-smi", "discovery", "-j"], environment, timeout)) as output:
        names = {str(entry["device_id"]): entry["device_name"] for entry in json.loads(output)["device_list"] or ()}
    whole_cards = environment.get("ZE_FLAT_DEVICE_HIERARCHY") == "COMPOSITE"
    devices: list[Device] = []
    for card_id, name in names.items():
        with reading(ask(["xpu-smi", "discovery", "-d", card_id, "-j"], environment, timeout)) as output:
            details = json.loads(output)
            tiles = 1 if whole_cards else int(details.get("number_of_tiles") or 1)
            memory = int(details.get("memory_physical_size_byte") or 0) // 2**20 // tiles or None
            driver = details.get("driver_version")
        for index in range(len(devices), len(devices) + tiles):
            tile = Device(name=name, vendor=Vendor.INTEL, arch="", memory_mib=memory, driver=driver)
            devices.append(replace(tile, uuid=f"intel-{index}", selector=str(index)))
    mask = environment.get(MASKS[Vendor.INTEL])
    # "0.1" is one tile of card 0.
    return visible(devices, mask and ",".join(dict.fromkeys(entry.partition(".")[0] for entry in mask.split(","))))
