"""Turning text into typed values."""

import pytest

from launcher.base.errors import BadValue
from launcher.base.typed import structure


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
