"""Parsing, merging and writing XLA_FLAGS."""

import os
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.rules import xla_flags

flag_sets = st.dictionaries(
    st.from_regex(r"xla_[a-c]", fullmatch=True), st.none() | st.text("ab ,=\"'\\\t-", max_size=6)
)


@given(flag_sets)
def test_xla_flags_round_trip(flags):
    assert xla_flags.parse(xla_flags.render(flags)) == flags


@given(flag_sets, flag_sets)
def test_merging_xla_flags_is_writing_one_after_the_other(earlier, later):
    merged = xla_flags.merge(earlier, later)
    assert merged == xla_flags.parse(f"{xla_flags.render(earlier)} {xla_flags.render(later)}") == {**earlier, **later}


def test_list_flags_accumulate():
    flags = xla_flags.parse("--xla_backend_extra_options=a=1,b --xla_backend_extra_options=a=2,c")
    assert flags == {"xla_backend_extra_options": "a=2,b,c"}


@pytest.mark.parametrize("text", ["--xla_a 1", "--xla_a=1 oops --xla_b", "'--xla_a=1'", "-xla_a=1", '--xla_a="open'])
def test_words_that_xla_would_drop_are_errors(text):
    with pytest.raises(ValueError, match="is not a flag"):
        xla_flags.parse(text)


def test_real_xla_reads_the_quoting_that_we_write():
    value = "a b\\c \"d\" 'e'"
    code = "from jaxlib import xla_client as x; o = x.CompileOptions(); print(o.executable_build_options.debug_options.xla_dump_to)"
    env = os.environ | {"XLA_FLAGS": xla_flags.render({"xla_gpu_enable_triton_gemm": "false", "xla_dump_to": value})}
    assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True) == f"{value}\n"
