"""One finished matrix in a file of its own, as `quantize` and the refit keep it for a later attempt."""

from pathlib import Path

from safetensors import safe_open

from ..formats import NumberFormat
from ..outputs.files import save_arrays
from .grid import Rounded
from .packing import Packed, pack

_PREDICTION = "predicted_divergence"


def save_packed(file: Path, packed: Packed, format: NumberFormat, prediction: float | None = None) -> None:
    predicted = {} if prediction is None else {_PREDICTION: repr(prediction)}
    save_arrays(file, packed._asdict(), {"bits": str(format.stored_bits), **predicted})


def load_packed(file: Path, format: NumberFormat) -> Packed:
    """A file with no `bits` in its metadata is from the first release, and holds a `Rounded`."""
    with safe_open(file, "numpy") as opened:
        if "bits" in (opened.metadata() or {}):
            return Packed._make(map(opened.get_tensor, Packed._fields))
        return pack(Rounded._make(map(opened.get_tensor, Rounded._fields)), format)


def load_prediction(file: Path) -> float | None:
    with safe_open(file, "numpy") as opened:
        text = (opened.metadata() or {}).get(_PREDICTION)
    return None if text is None else float(text)
