"""The `eval.tasks` lane."""
