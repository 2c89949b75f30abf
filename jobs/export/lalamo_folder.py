"""lalamo's own folder, without the files that tell what data the model has seen."""

from pathlib import Path

from ..model.storage import save_model
from ..outputs.grids import read_grids, write_grids
from .shipment import Shipment


def write(shipment: Shipment, folder: Path) -> None:
    save_model(shipment.model, folder, {})
    if shipment.folder is not None:
        write_grids(folder, read_grids(shipment.folder))
