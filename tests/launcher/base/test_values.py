"""The parsers: YAML scalars, durations, sizes, card requests, XLA_FLAGS and typed records."""

import json
import os
import subprocess
import sys

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from launcher.base.errors import BadValue, LaunchError
from launcher.base.typed import structure, unstructure
from launcher.base.units import Duration, Size
from launcher.base.yaml_text import read_text
from launcher.hardware.catalog import card_names
from launcher.hardware.target import GpuRequest, UnknownCard, catalog_target
from launcher.lane import Shard
from launcher.rules import xla_flags
from launcher.spec.schema import Options


@pytest.mark.parametrize(
    "text", ["1:30:00", "30:00", "off", "no", "3.10", "0123", "1234e56", "1_000", "2026-12-25", "True"]
)
def test_yaml_traps_stay_as_typed(text):
    assert read_text(f"on: {text}", "spec")[0] == {"on": text}


@given(st.from_regex(r"[-+]?[0-9][0-9a-fx_.:e+-]{0,8}[0-9]", fullmatch=True))
def test_a_scalar_prints_as_it_was_typed(text):
    assert str(read_text(f"key: {text}", "spec")[0]["key"]) == text


words = st.text("abc xyz:#-é'\"\n", min_size=1, max_size=8)
documents = st.recursive(
    words | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(words, inner), max_leaves=12
)


@given(documents, st.booleans())
def test_yaml_reads_what_pyyaml_writes(document, flow):
    assert read_text(yaml.safe_dump({"top": document}, default_flow_style=flow), "spec")[0] == {"top": document}


@given(st.text("ab:-[]{},&*!|>'\"?<%@# \n\t\x07", max_size=30))
def test_any_text_is_read_or_refused_by_name(text):
    try:
        read_text(text, "spec.yaml")
    except LaunchError as error:
        assert str(error).startswith("spec.yaml")


def test_merge_keys_yield_to_explicit_ones():
    assert read_text("a: &a {x: 1, y: 2}\nb: {y: 3, <<: *a}", "spec")[0]["b"] == {"x": 1, "y": 3}


def test_alias_bombs_and_deep_nesting_are_refused():
    bomb = "l0: &l0 [x, x]\n" + "".join(f"l{n}: &l{n} [*l{n - 1}, *l{n - 1}]\n" for n in range(1, 40))
    with pytest.raises(LaunchError, match="aliases expand"):
        read_text(bomb, "spec")
    with pytest.raises(LaunchError, match="nested"):
        read_text("[" * 50 + "]" * 50, "spec")


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("1:30:00", 5400),
        ("30:00", 1800),
        ("90", 5400),
        ("2h", 7200),
        ("1h 30min", 5400),
        ("1.5 Hours", 5400),
        ("0.5s", 0.5),
        ("1-12", 129600),
        ("1-00:30", 88200),
        ("2-01:02:03", 176523),
    ],
)
def test_durations(text, seconds):
    assert Duration.parse(text) == Duration.parse(str(Duration.parse(text))) == Duration(seconds)


@pytest.mark.parametrize("text", ["", "0", "-5", "soon", "1:99", "2 weeks", "1h30", "1:2:3:4"])
def test_bad_durations(text):
    with pytest.raises(ValueError, match="not a duration"):
        Duration.parse(text)


@given(st.integers(0, 400), st.integers(0, 23), st.integers(0, 59), st.integers(1, 59))
def test_both_spellings_of_a_duration_agree(days, hours, minutes, seconds):
    slurm = Duration.parse(f"{days}-{hours}:{minutes:02}:{seconds:02}")
    assert slurm == Duration.parse(f"{days}d{hours}h{minutes}m{seconds}s") == Duration.parse(str(slurm))


@pytest.mark.parametrize(
    ("text", "mib"), [("32G", 32768), ("1.5 GiB", 1536), ("512mb", 512), ("100", 100), ("1T", 2**20)]
)
def test_sizes(text, mib):
    assert Size.parse(text) == Size.parse(str(Size(mib))) == Size(mib)


@given(st.sampled_from([*card_names(), "any"]), st.integers(1, 16))
def test_card_requests_round_trip(card, count):
    request = GpuRequest.parse(f" {card.upper()}:{count} ")
    assert request == GpuRequest(card, count) == GpuRequest.parse(str(request))


@pytest.mark.parametrize("text", ["t4:0", "t4:", "t4:two", "t4:-1", "l40", "none:2", ""])
def test_bad_card_requests(text):
    with pytest.raises((ValueError, UnknownCard), match=r"unknown card|not a number|names no card"):
        catalog_target(GpuRequest.parse(text))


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


@given(
    st.fixed_dictionaries(
        {},
        optional={
            "resources": st.fixed_dictionaries(
                {},
                optional={
                    "gpu": st.sampled_from(["T4:2", "none", 2]),
                    "time": st.integers(1, 10**6) | st.just("0.001s"),
                    "memory": st.integers(1, 10**7),
                    "cpu_fallback": st.sampled_from(["yes", "Off", True]),
                },
            ),
            "env": st.dictionaries(words, words | st.integers()),
            "rules": st.fixed_dictionaries({"disable": st.lists(words)}),
        },
    )
)
def test_options_survive_being_stored(given_options):
    options = structure(Options, given_options)
    assert structure(Options, json.loads(json.dumps(unstructure(options)))) == options


@pytest.mark.parametrize(
    ("kind", "text", "value"), [(int, "1e3", 1000), (int, "0123", 123), (float, "1e-3", 0.001), (str, 3, "3")]
)
def test_the_type_decides_what_text_means(kind, text, value):
    assert structure(kind, text) == value


@pytest.mark.parametrize(
    ("kind", "text"), [(int, "1.5"), (int, "true"), (int, "1e999999"), (float, "nan"), (bool, "maybe")]
)
def test_text_of_the_wrong_type(kind, text):
    with pytest.raises(BadValue, match="expected"):
        structure(kind, text)


@given(st.integers(0, 200), st.integers(1, 20))
def test_shards_cover_every_item_once(total, count):
    shares = [Shard(index, count).of(total) for index in range(count)]
    assert [item for share in shares for item in share] == list(range(total))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1
