"""Reading YAML: scalars stay as typed, and files read alike in every encoding."""

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from launcher.base.errors import LaunchError
from launcher.base.yaml_text import read_file, read_text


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


@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["no mark", "byte order mark"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["", "a", "\n", "a: 1", "é: grüß 漢字 🙂\r\nb: [x]\r\n", "#漢\na: 1", "#\u4e00\na: 1"])
def test_a_file_reads_alike_in_every_encoding(tmp_path, text, encoding, mark):
    path = tmp_path / "spec.yaml"
    path.write_bytes((mark + text).encode(encoding))
    assert read_file(path) == read_text(text, "spec")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_hints_see_the_decoded_text(tmp_path, encoding):
    path = tmp_path / "spec.yaml"
    path.write_bytes("a:\n\tb: 1\n".encode(encoding))
    with pytest.raises(LaunchError, match=r"spec.yaml:2: .*Indent with spaces"):
        read_file(path)


@pytest.mark.parametrize("data", ["a: grüß".encode("latin-1"), "a: 1".encode("utf-16")[:-1]])
def test_other_bytes_are_refused(tmp_path, data):
    path = tmp_path / "spec.yaml"
    path.write_bytes(data)
    with pytest.raises(LaunchError, match="Save it as UTF-8"):
        read_file(path)
