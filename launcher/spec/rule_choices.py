"""The typed form of a spec's `rewrites` and `rules`.

A rewrite changes a library's setting inside the job's process. A rule applies rewrites, variables and XLA flags where
its condition holds.
"""

from dataclasses import field
from typing import Literal, Self

from ..base.frozen import frozen, frozen_kw_only
from ..base.typed import unstructure
from ..hardware.device import Family, Vendor
from ..lane import setting

# By dotted name, as in "lalamo.attention".
type RewriteValues = dict[str, str | int | bool]


@frozen_kw_only
class LalamoRewrites:
    activation_dtype: Literal["float32", "bfloat16"] | None = setting("of activations and the KV cache", None)
    attention: Literal["xla", "pallas"] | None = setting("the default attention kernel", None)


@frozen_kw_only
class LaneRewrites:
    attention: Literal["xla", "cudnn"] | None = setting("the lanes' kernel for whole sequences", None)
    kernels: Literal["xla", "pallas"] | None = setting("the lanes' search for a group's grid", None)


@frozen_kw_only
class TorchRewrites:
    matmul_tf32: bool | None = setting("TF32 in matmuls", None)
    cudnn_tf32: bool | None = setting("TF32 in cuDNN", None)
    fp16_reduction: bool | None = setting("reduced-precision reductions in float16 matmuls", None)
    bf16_reduction: bool | None = setting("reduced-precision reductions in bfloat16 matmuls", None)
    math_attention_reduction: bool | None = setting("reduced-precision reductions in math attention", None)
    blas: Literal["cublas", "cublaslt", "hipblas", "ck"] | None = setting("the preferred BLAS library", None)
    linalg: Literal["cusolver", "magma"] | None = setting("the preferred linear algebra library", None)
    cufft_plan_cache_size: int | None = setting("plans that cuFFT keeps on each device", None, minimum=0)
    flash_attention: bool | None = setting("the flash attention backend", None)
    memory_efficient_attention: bool | None = setting("the memory-efficient attention backend", None)
    math_attention: bool | None = setting("the math attention backend", None)
    cudnn_attention: bool | None = setting("the cuDNN attention backend", None)


@frozen_kw_only
class TritonRewrites:
    allocator: bool | None = setting("give kernels scratch memory from PyTorch, in every thread", None)


@frozen_kw_only
class Rewrites:
    takes_dotted_keys = True

    lalamo: LalamoRewrites = field(default_factory=LalamoRewrites)
    lanes: LaneRewrites = field(default_factory=LaneRewrites)
    torch: TorchRewrites = field(default_factory=TorchRewrites)
    triton: TritonRewrites = field(default_factory=TritonRewrites)

    def given(self) -> RewriteValues:
        """The rewrites that are set, by dotted name."""
        return {
            f"{library}.{name}": value
            for library, values in unstructure(self).items()
            for name, value in values.items()
            if value is not None
        }


@frozen
class Range:
    """A range of numbers or versions in pip's syntax, as in ">=8.0,<9". A bare number matches only itself."""

    text: str

    @classmethod
    def parse(cls, text: str) -> Self:
        # `packaging` is imported in these methods to keep it out of start-up, since most specs have no range.
        from packaging.specifiers import InvalidSpecifier, SpecifierSet

        parts = [] if text.strip() == "*" else [part.strip() for part in text.split(",")]
        specifiers = ",".join(f"=={part}" if part[:1].isdigit() else part for part in parts)
        try:
            SpecifierSet(specifiers)
        except InvalidSpecifier:
            raise ValueError(f'{text!r} is not a range. Write 7.5, "<8.0", ">=0.10.2,<0.12", "12.*" or "*".') from None
        return cls(specifiers or "*")

    def __str__(self) -> str:
        return self.text

    def __contains__(self, value: object) -> bool:
        from packaging.specifiers import SpecifierSet
        from packaging.version import InvalidVersion, Version

        specifiers = SpecifierSet(self.text.strip("*") and self.text)
        try:
            return value is not None and specifiers.contains(Version(str(value)), prereleases=True)
        except InvalidVersion:
            return self.text == "*"


@frozen_kw_only
class Condition:
    """When a rule applies. Every field that is set must match, and one card must match all the fields on cards."""

    card: tuple[str, ...] | str = ()
    vendor: Vendor | None = None
    family: Family | None = None
    arch: tuple[str, ...] | str = ()
    capability: Range | None = None
    memory_mib: Range | None = None
    multiprocessors: Range | None = None
    shared_memory: Range | None = None
    driver: Range | None = None
    devices: Range | None = None
    arm_host: bool | None = None
    packages: dict[str, Range] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)


@frozen_kw_only
class CustomRule:
    why: str = setting("the reason, which plans show")
    when: Condition = field(default_factory=Condition)
    source: str = ""
    env: dict[str, str] = field(default_factory=dict)
    xla_flags: str = ""
    rewrites: Rewrites = field(default_factory=Rewrites)
    refuse: bool = False


@frozen_kw_only
class RuleChoices:
    disable: tuple[str, ...] = ()
    add: dict[str, CustomRule] = field(default_factory=dict)
