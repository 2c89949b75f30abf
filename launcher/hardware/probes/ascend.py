"""Huawei's Ascend chips, from the table of `npu-smi info`, which has two lines for each."""

import re
import shutil
from collections.abc import Mapping, Sequence

from ...base.programs import ask, reading
from ..device import Device, Vendor
from .masks import MASKS, visible


def probe(environment: Mapping[str, str], timeout: float) -> Sequence[Device]:
    if not shutil.which("npu-smi", path=environment.get("PATH")):
        return ()
    with reading(ask(["npu-smi", "info"], environment, timeout)) as output:
        chips = _parse(output)
    return visible(chips, environment.get(MASKS[Vendor.HUAWEI]))


def _parse(output: str) -> list[Device]:
    table = output[output.index("| NPU") :].partition("Process id")[0]
    driver = re.search(r"Version:\s*(\S+)", output)
    rows = [line.strip("| ").split("|") for line in table.splitlines() if re.match(r"\|\s*\d", line)]
    chips = []
    for index, (first, second) in enumerate(zip(rows[::2], rows[1::2], strict=True)):
        name = first[0].split(maxsplit=1)[1].strip()
        # The mask counts physical ids where the table has them, and otherwise the chips in order.
        selector = second[0].split()[1] if "Phy-ID" in table else str(index)
        # The last column lists ordinary memory and then HBM, if the chip has any. Take the larger total.
        memory = max(int(total) for total in re.findall(r"\d+\s*/\s*(\d+)", second[-1]))
        chip = Device(
            name=name,
            vendor=Vendor.HUAWEI,
            arch=f"Ascend{name.removeprefix('Ascend')}",
            memory_mib=memory or None,
            driver=driver[1] if driver else None,
            uuid=f"ascend-{selector}",
            selector=selector,
        )
        chips.append(chip)
    return chips
