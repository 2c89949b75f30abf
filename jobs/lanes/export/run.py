"""Writes a model in another engine's format, with its card."""

from dataclasses import replace
from importlib import import_module
from pathlib import Path

from lalamo import LanguageModel
from lalamo.weight_matrix import FullPrecisionMatrix

from launcher.lane import Context, LaneError, Metrics, Rehearsal

from ... import export
from ...export.card import write_export_card
from ...export.checks import cannot_write, require_engine
from ...export.gguf_tokenizer import read_vocabulary
from ...export.manifest import Manifest, write_manifest
from ...export.registry import FORMATS, ExportTarget
from ...export.shipment import Shipment
from ...inputs.models import LICENSE_FILES, hub_repo
from ...joined import MatrixFormat, grids_by_part
from ...model.layers import LayerPath, embedding_layers, layer_name, linear_layers
from ...model.loading import load_model, model_grids, rehearsed_model, source_folder
from ...outputs.base_model import BaseModel, base_model, copy_license_files
from ...outputs.grids import true_format
from ...outputs.provenance import JsonObject, read_provenance
from ...quant.packing import format_of, has_integer_codes
from ...quant.sizes import size_metrics
from ...targets import NATIVE_TARGETS, stores
from .choice import OTHER_MODEL, chosen_target, would_round_twice
from .settings import Settings

# What a format can put in its folder, beside the licence. An output also gets files of the launcher's.
_MODEL_FILES = ("model*", "*config.json", "tokenizer.json", "grids.json", "README.md")


def run(settings: Settings, context: Context) -> Metrics:
    target, source = chosen_target(settings, lambda _: None), source_folder(settings.model)
    assert target is not None
    format, model, record = FORMATS[target], load_model(settings.model), read_provenance(source)
    evaluation, base = _evaluation(settings, record), _base_model(settings, source, context)
    grids = _grids(settings, model, target)
    shipment = Shipment(
        model=model, formats=grids if format.grids else {}, folder=source, base=base, longest=None, warn=context.warn
    )
    if target not in NATIVE_TARGETS:
        shipment = _within_the_engine(shipment, settings, target)

    context.progress("writing", 0, 0)
    (folder := context.output / format.folder).mkdir(exist_ok=True)
    import_module(f"{export.__name__}.{format.module}").write(shipment, folder)
    copy_license_files(source, folder)
    size_mib = sum(path.stat().st_size for path in folder.glob("model*")) / 2**20
    bits_per_weight = size_metrics(size_mib, linear_layers(model.decoder) | embedding_layers(model.decoder), grids)
    sizes = {"size_mib": size_mib, "bits_per_weight": bits_per_weight["bits_per_weight"]}
    listed = [grid for each in grids.values() for grid in grids_by_part(each).values()]
    write_export_card(folder, format, base, listed, sizes, record, evaluation)
    files = sorted(path for pattern in (*_MODEL_FILES, *LICENSE_FILES) for path in folder.glob(pattern))
    write_manifest(context.output, Manifest(target, format.folder, {path.name: path.stat().st_size for path in files}))
    return {"target": target, **sizes}


def _grids(settings: Settings, model: LanguageModel, target: ExportTarget) -> dict[LayerPath, MatrixFormat]:
    """The grids of the quantized matrices. Refuses one that the target cannot hold as it is."""
    listed, grids = model_grids(settings.model), dict[LayerPath, MatrixFormat]()
    wanted = FORMATS[target].grids
    for path, matrix in (linear_layers(model.decoder) | embedding_layers(model.decoder)).items():
        if has_integer_codes(matrix):
            grids[path] = true_format(layer_name(path), format_of(matrix), matrix.shape[-2], listed)
        if wanted not in (None, *NATIVE_TARGETS) and not isinstance(matrix, FullPrecisionMatrix):
            assert wanted is not None
            if path not in grids or not stores(wanted, grids[path]):
                raise would_round_twice(f"{layer_name(path)} is rounded to a grid that is not the target's", target)
    return grids


def _within_the_engine(shipment: Shipment, settings: Settings, target: ExportTarget) -> Shipment:
    """Repeats the checks of the plan, which may not have known the model, and limits the length if it has to."""
    try:
        description = shipment.description
        require_engine(target, description)
        if target == "gguf":
            read_vocabulary(shipment.model.token_codec.tokenizer.to_str(), description.vocabulary)
    except LaneError as error:
        raise cannot_write(settings.model, target, error) from None
    if (engine := FORMATS[target].engine) is None or (longest := engine.longest(description)) == description.longest:
        return shipment
    shipment.warn(
        f"{engine.name} ignores the `sliding_window` of a {description.family} model, so the export declares a context "
        f"of {longest} tokens, and not {description.longest}. Its logits for longer texts are not the model's."
    )
    return replace(shipment, longest=longest)


def _base_model(settings: Settings, source: Path, context: Context) -> BaseModel:
    base = base_model(source, hub_repo(settings.model))
    if settings.license not in (None, base.license.get("license")):
        base = replace(base, license={"license": str(settings.license)})
    base = replace(base, repo=settings.base_model or base.repo)
    if not base.license:
        context.warn("the original's licence is not known, so the card names none. Before you share it, set `license`.")
    return base


def _evaluation(settings: Settings, model_record: JsonObject | None) -> JsonObject | None:
    if settings.evaluation is None:
        return None
    if (record := read_provenance(settings.evaluation)) is None or record["lane"] != "eval":
        raise LaneError(f"{settings.evaluation} has no figures of this release's `eval`. Run that.", key="evaluation")
    is_same = (
        record["sources"] == [model_record] if model_record else record["settings"]["model"] == str(settings.model)
    )
    if not is_same:
        raise LaneError(OTHER_MODEL, key="evaluation")
    return record


def rehearse(settings: Settings, rehearsal: Rehearsal) -> None:
    """It goes by the unquantized model, which no export is larger than, except for one in float32."""
    model = rehearsed_model(settings.model, rehearsal)
    is_plain = chosen_target(settings, rehearsal.origin) == "safetensors"
    disk_bytes = 4 * model.parameters if is_plain else model.stored_bytes
    rehearsal.needs(host_bytes=model.converting_bytes * (2 if is_plain else 1), disk_bytes=disk_bytes)
