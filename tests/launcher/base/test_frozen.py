from dataclasses import FrozenInstanceError, dataclass, field, replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.base.frozen import frozen, frozen_kw_only


def define(decorator):
    @decorator
    class Point:
        x: int
        label: tuple[str, ...] = ()
        note: int = field(default=0, compare=False)
        hidden: int = field(default=0, repr=False)

    return Point


OURS, STOCK = define(frozen), define(dataclass(frozen=True))
VALUES = st.tuples(st.integers(0, 1), st.sampled_from([(), ("a",)]), st.integers(0, 1), st.integers(0, 1))


@given(VALUES, VALUES)
def test_records_compare_hash_and_print_as_stock_dataclasses_do(first, second):
    assert (OURS(*first) == OURS(*second)) == (STOCK(*first) == STOCK(*second))
    assert len({OURS(*first), OURS(*second)}) == len({STOCK(*first), STOCK(*second)})
    assert repr(OURS(*first)) == repr(STOCK(*first))
    assert OURS(*first) != STOCK(*first)


def test_a_record_cannot_be_changed_and_may_insist_on_keywords():
    by_keyword = define(frozen_kw_only)
    assert replace(by_keyword(x=1), x=2) == by_keyword(x=2)
    with pytest.raises(TypeError):
        by_keyword(1)
    with pytest.raises(FrozenInstanceError):
        by_keyword(x=1).x = 2


def test_a_class_keeps_a_method_of_its_own():
    @frozen
    class Empty:
        def __repr__(self):
            return "nothing"

    assert (repr(Empty()), Empty() == Empty()) == ("nothing", True)
