"""Requests for cards, as `--gpu` takes them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.hardware.catalog import card_names
from launcher.hardware.target import GpuRequest, UnknownCard, catalog_target


@given(st.sampled_from([*card_names(), "any"]), st.integers(1, 16))
def test_card_requests_round_trip(card, count):
    request = GpuRequest.parse(f" {card.upper()}:{count} ")
    assert request == GpuRequest(card, count) == GpuRequest.parse(str(request))


@pytest.mark.parametrize("text", ["t4:0", "t4:", "t4:two", "t4:-1", "l40", "none:2", ""])
def test_bad_card_requests(text):
    with pytest.raises((ValueError, UnknownCard), match=r"unknown card|not a number|names no card"):
        catalog_target(GpuRequest.parse(text))
