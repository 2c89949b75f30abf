"""The card of an exported model. It is for strangers, so it names no file of the user's."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..formats import NumberFormat
from ..outputs.base_model import BaseModel
from ..outputs.model_card import code_block, with_paths, write_card
from ..outputs.provenance import JsonObject
from ..targets import gguf_type
from .registry import Format

_FIGURES = {
    "kl": "KL divergence from the original",
    "kl_p99": "... at the 99th percentile",
    "top1_agreement": "Same likeliest token as the original",
    "perplexity": "Perplexity",
    "original_perplexity": "The original's perplexity",
}


def write_export_card(
    folder: Path,
    format: Format,
    base: BaseModel,
    grids: Sequence[NumberFormat],
    sizes: Mapping[str, float],
    record: JsonObject | None,
    evaluation: JsonObject | None,
) -> None:
    """`record` is the model's provenance, and `evaluation` that of an `eval` of it."""
    metadata = {"library_name": format.library, "pipeline_tag": "text-generation"}
    if grids and base.repo:
        metadata["base_model_relation"] = "quantized"
    sections = [
        f"## Use\n\nIn this model's folder:\n\n{code_block([format.command.format(place='.')])}",
        _format_section(format, grids, sizes),
        *([_evaluation_section(_without_paths(evaluation))] if evaluation else []),
    ]
    write_card(folder, base, metadata, sections, record and _without_paths(record))


def _without_paths(record: JsonObject) -> JsonObject:
    return dict(with_paths(record, lambda _: "(local)"))


def _format_section(format: Format, grids: Sequence[NumberFormat], sizes: Mapping[str, float]) -> str:
    kinds = [f"- {count} of {_name(grid)}\n" for grid, count in Counter(grids).most_common()]
    text = f"## Format\n\nThis is {format.title}, and takes {sizes['size_mib']:.1f} MiB."
    if not kinds:
        return f"{text} No matrix is quantized.\n"
    bits = f"The layers were rounded to {sizes['bits_per_weight']:.2f} bits per weight, scales included."
    counting = "With q, k and v, or gate and up, counted as one where they are alike"
    return f"{text} {bits}\n{counting}, the matrices are:\n\n{''.join(kinds)}"


def _name(grid: NumberFormat) -> str:
    kind = (
        f"{grid.bits} bits in groups of {grid.group_size}"
        + ", symmetric" * grid.symmetric
        + ", rotated" * grid.hadamard
    )
    return name.upper() if (name := gguf_type(grid)) else kind


def _evaluation_section(evaluation: JsonObject) -> str:
    metrics, rows = evaluation["metrics"], ["| Figure | Value |", "|---|---|"]
    for key in filter(metrics.__contains__, _FIGURES):
        error = f" ± {metrics[f'{key}_se']:.2g}" if f"{key}_se" in metrics else ""
        rows.append(f"| {_FIGURES[key]} | {metrics[key]:.4g}{error} |")
    method = (
        f"Measured by `launch` on {metrics['tokens']:,} tokens of {', '.join(evaluation['data'])} text, with "
        f"{metrics['activations']} activations. An engine's own kernels add some error. ± is one standard error."
    )
    return "\n".join(["## Evaluation\n", *rows, "", method, ""])
