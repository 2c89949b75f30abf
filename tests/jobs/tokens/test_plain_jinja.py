"""A rewritten template gives in Jinja's default environment what the original gives in transformers."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jinja2 import Template

from launcher_jobs.tokens.plain_jinja import to_plain_jinja
from launcher_jobs.tokens.template import ChatTemplate


def assert_same(source, **variables):
    expected = ChatTemplate({"default": source}, {}).render([{"role": "user"}], None, variables, as_prompt=True)
    assert Template(to_plain_jinja(source)).render(variables) == expected


def _blocks(inner):
    body = st.lists(inner, max_size=4).map("".join)
    return st.one_of(
        st.builds("{{% if n % {} %}}{}{{%- elif n > 3 %}}{}{{% else -%}}{}{{% endif %}}".format, st.integers(2, 3), body, body, body),
        st.builds("{{% for n in range(n + 1) %}}{}{{% endfor %}}".format, body),
        st.builds("{{%+ with n = n + 1 %}}{}{{% endwith %}}".format, body),
    )  # fmt: skip


LEAVES = ["{% break %}", "{% continue %}", "{{ n }}", "{{- loop.last -}}", "\n", "  ", "a'\"\\ { ", "{# note #}", "é"]


@given(st.lists(st.recursive(st.sampled_from(LEAVES), _blocks, max_leaves=8), max_size=5))
def test_whitespace_and_loop_controls(parts):
    assert_same("{% for n in range(5) %}" + "".join(parts) + "{% endfor %}.")


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text() | st.just("<a b='c'>&\\u003c\x7f"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)
ARGUMENTS = ["", "()", "(indent=2)", "(ensure_ascii=true)", "(separators=(',', ':'), sort_keys=true)"]


@given(VALUES, st.sampled_from(ARGUMENTS))
def test_tojson(value, arguments):
    assert_same("{{ '<' + value | tojson" + arguments + " }}", value=value)


@pytest.mark.parametrize(
    "expression",
    [
        "a.b[0] | trim | tojson | upper",
        "'<' ~ (a.b[0] + '>') | tojson",
        "a.get('b')[0].strip() | replace('x', '<') | tojson | tojson",
        "1 if not a else [a | tojson, '<' | tojson] | tojson",
    ],
)
def test_tojson_takes_the_same_operand(expression):
    assert_same("{{ " + expression + " }}", a={"b": [" x é "]})


def test_a_template_that_both_read_alike_is_kept():
    source = "{%- for m in messages -%}\n  {{ m.content }}\n{%- endfor %}"
    assert to_plain_jinja(source) == source
