"""Refusing the settings that the `target` cannot follow. Nothing here imports JAX."""

from dataclasses import replace

from launcher.lane import LaneError

from ...formats import UNQUANTIZED
from ...targets import GGUF_TYPES, NATIVE_TARGETS
from .layer_names import OVERRIDE_KEYS
from .settings import RoundingSettings


def for_target[Settings: RoundingSettings](settings: Settings) -> Settings:
    """Checks the settings against their target, and fills in those that follow from it."""
    target, is_native = settings.target, settings.target in NATIVE_TARGETS
    if settings.for_uzu and not is_native:
        raise LaneError(f"a model is rounded for one engine, and `target` is {target}. Remove one.", key="for_uzu")
    if settings.size_key == "size_mib" and not is_native:
        raise LaneError(f"this is the size of lalamo's file. For {target}, set `bits_per_weight`.", key="size_mib")
    if target == "compressed-tensors" and settings.embedding_bits != UNQUANTIZED:
        raise LaneError("compressed-tensors is written with a plain embedding. Make it 16.", key="embedding_bits")
    defaults = RoundingSettings(model=settings.model)
    for key in OVERRIDE_KEYS:
        if (value := getattr(settings, key)) != getattr(defaults, key) and (problem := _problem(target, key, value)):
            raise LaneError(problem, key=key)
    for entry in settings.layers:
        for key, value in vars(entry).items():
            if value is not None and (problem := _problem(target, key, value)):
                raise LaneError(f"for {entry.match!r}, {problem}", key="layers")
        if entry.type and entry.bits:
            raise LaneError(f"{entry.match!r} has both `type` and `bits`. Remove one.", key="layers")
    hadamard = is_native if settings.hadamard is None else settings.hadamard
    return replace(settings, hadamard=hadamard, for_uzu=settings.for_uzu or target == "uzu")


def _problem(target: str, key: str, value: object) -> str | None:
    if key == "type" and target != "gguf":
        return f"`type` names a GGUF type, and the target is {target}. Set `target: gguf`, or remove `type`."
    if key == "hadamard" and value and target not in NATIVE_TARGETS:
        return f"an engine that reads {target} cannot undo the rotation. Remove `hadamard`."
    if key == "symmetric" and value and target == "mlx":
        return "MLX stores an offset for every group. Remove `symmetric`."
    if target == "gguf" and key in ("bits", "group_size", "symmetric") and (key, value) != ("bits", UNQUANTIZED):
        return f"GGUF's grids go by name. Remove `{key}`, and set `type` to one of {', '.join(GGUF_TYPES)}."
    return None
