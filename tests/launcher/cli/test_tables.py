"""Tables of metrics in a narrow terminal."""

import sys

from launcher.cli.render.text import folded_table, table


def test_a_wide_table_is_folded_only_in_a_terminal(monkeypatch):
    header, rows = ["task", "first", "second", "a_name_that_is_too_long", "last"], [["one", 1, 2, 3, 4]]
    monkeypatch.setenv("COLUMNS", "20")
    assert folded_table(header, rows) == table(header, rows)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert [part.split() for part in folded_table(header, rows).split("\n\n")] == [
        ["task", "first", "second", "one", "1", "2"],
        ["task", "a_name_that_is_too_long", "one", "3"],
        ["task", "last", "one", "4"],
    ]
