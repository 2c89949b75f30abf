"""The typed form of a spec, stored and read again."""

import json

from hypothesis import given
from hypothesis import strategies as st

from launcher.base.typed import structure, unstructure
from launcher.spec.schema import Options

words = st.text("abc xyz:#-é'\"\n", min_size=1, max_size=8)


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
