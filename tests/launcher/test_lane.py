"""The helpers of the lane API."""

from hypothesis import given
from hypothesis import strategies as st

from launcher.lane import Shard


@given(st.integers(0, 200), st.integers(1, 20))
def test_shards_cover_every_item_once(total, count):
    shares = [Shard(index, count).of(total) for index in range(count)]
    assert [item for share in shares for item in share] == list(range(total))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1
