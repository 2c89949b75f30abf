"""The packed bytes against readers that we did not write, for awkward weights too."""

import gguf
import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.lane import LaneError
from launcher_jobs.export.bit_streams import packed_words
from launcher_jobs.export.gguf_blocks import encode
from launcher_jobs.quant.grid import Rounded, round_groups
from launcher_jobs.quant.packing import pack, unpack
from launcher_jobs.targets import GGUF_TYPES

nearest = jax.jit(round_groups, static_argnums=1)


def stored(weights, type):
    """As it comes back from lalamo's file."""
    grid = GGUF_TYPES[type]
    rounded = nearest(weights.astype(np.float32).reshape(len(weights), -1, grid.group_size), grid)
    return unpack(pack(Rounded(*map(np.asarray, rounded)), grid), grid)


@pytest.mark.parametrize("type", GGUF_TYPES)
@settings(max_examples=15)
@given(seed=st.integers(0, 2**32 - 1), size=st.sampled_from([1e-7, 1e-4, 0.02, 30]))
def test_the_gguf_package_decodes_our_values(type, seed, size):
    generator = np.random.default_rng(seed)
    weights = size * generator.standard_normal((6, 512)) * np.exp(generator.standard_normal((6, 32))).repeat(16, 1)
    weights[0], weights[1, :256], weights[2, :32] = np.abs(weights[0]), 0, size
    rounded = stored(weights, type)
    decoded = gguf.dequantize(encode(rounded, type), gguf.GGMLQuantizationType[type.upper()])
    np.testing.assert_allclose(decoded, rounded.values().reshape(6, -1), rtol=0, atol=1e-6 * np.abs(weights).max())
    if size >= 0.02:
        assert np.square(decoded - weights).mean() < 4.0 ** (1 - GGUF_TYPES[type].bits) * np.square(weights).mean()


def test_scales_that_are_not_multiples_of_a_unit_are_refused():
    rounded = stored(np.random.default_rng(0).standard_normal((1, 256)), "q4_k")
    with pytest.raises(LaneError, match="not those of the K type"):
        encode(rounded._replace(scales=rounded.scales * np.linspace(1, 1.01, 8, dtype=np.float32)), "q4_k")


@given(
    st.integers(1, 8).flatmap(lambda bits: st.tuples(st.just(bits), st.lists(st.integers(0, 2**bits - 1), min_size=1)))
)
def test_a_row_is_one_stream_of_bits(case):
    bits, codes = case
    number = sum(code << (bits * place) for place, code in enumerate(codes))
    assert packed_words(np.array([codes], np.uint8), bits).tobytes() == number.to_bytes(
        -(-len(codes) * bits // 32) * 4, "little"
    )
