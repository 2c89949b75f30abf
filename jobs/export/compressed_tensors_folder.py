"""The `pack-quantized` format of compressed-tensors, in which a weight is (code - zero point) * scale."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ..formats import NumberFormat
from ..inputs.tensors import EMBEDDINGS
from ..model.lazy import LazyArray
from .bit_streams import packed_codes, packed_words, word_count
from .plain_folder import by_group, quantized_modules, write_folder
from .shipment import QuantizedTensor, Shipment

_FORMAT = "pack-quantized"


def write(shipment: Shipment, folder: Path) -> None:
    modules: dict[NumberFormat, list[str]] = defaultdict(list)
    for name, tensor in quantized_modules(shipment):
        modules[tensor.format].append(name)
    plain = [
        name.removesuffix(".weight")
        for name, tensor in shipment.tensors.items()
        if isinstance(tensor, LazyArray) and tensor.ndim == 2 and name != EMBEDDINGS
    ]
    groups = {
        f"group_{number}": _group(format, names if len(modules) > 1 else ["Linear"])
        for number, (format, names) in enumerate(modules.items())
    }
    config = {
        "quant_method": "compressed-tensors",
        "format": _FORMAT,
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": sorted({*plain, "lm_head"}),
    }
    write_folder(shipment, folder, shipment.dtype, _encode, **({"quantization_config": config} if groups else {}))


def _group(format: NumberFormat, targets: list[str]) -> dict[str, object]:
    grid = {"num_bits": format.bits, "group_size": format.group_size, "symmetric": format.symmetric}
    return {"targets": targets, "format": _FORMAT, "weights": {"type": "int", "strategy": "group", **grid}}


def _encode(tensor: QuantizedTensor, dtype: np.dtype) -> dict[str, LazyArray]:
    (rows, columns), format = tensor.shape, tensor.format

    def zero_points() -> Iterator[np.ndarray]:
        """These are packed down the columns."""
        yield packed_words(np.concatenate([band.zero_points for band in tensor.bands()]).T, format.bits).T.view("<i4")

    parts = {
        "weight_packed": packed_codes(tensor, np.int32),
        "weight_scale": by_group(tensor, dtype, lambda band: band.scales),
        "weight_shape": LazyArray((2,), np.dtype(np.int64), lambda: iter([np.array(tensor.shape, np.int64)])),
    }
    if not format.symmetric:
        shape = word_count(rows, format.bits), columns // format.group_size
        parts["weight_zero_point"] = LazyArray(shape, np.dtype(np.int32), zero_points)
    return parts
