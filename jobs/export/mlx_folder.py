"""MLX's affine format, in which a weight is scale * code + bias."""

from collections import Counter
from pathlib import Path

import numpy as np

from ..formats import NumberFormat
from ..model.lazy import LazyArray
from .bit_streams import packed_codes
from .plain_folder import by_group, quantized_modules, write_folder
from .shipment import QuantizedTensor, Shipment


def write(shipment: Shipment, folder: Path) -> None:
    formats = {name: tensor.format for name, tensor in quantized_modules(shipment)}
    config = {}
    if formats:
        ((usual, _),) = Counter(formats.values()).most_common(1)
        others = {name: _settings(format) for name, format in formats.items() if format != usual}
        config["quantization"] = _settings(usual) | others
    write_folder(shipment, folder, shipment.dtype, _encode, **config)


def _settings(format: NumberFormat) -> dict[str, object]:
    return {"group_size": format.group_size, "bits": format.bits, "mode": "affine"}


def _encode(tensor: QuantizedTensor, dtype: np.dtype) -> dict[str, LazyArray]:
    stored = tensor.format.scale_dtype
    return {
        "weight": packed_codes(tensor, np.uint32),
        "scales": by_group(tensor, dtype, lambda band: band.scales),
        "biases": by_group(tensor, dtype, lambda band: (-band.scales * band.zero_points).astype(stored)),
    }
