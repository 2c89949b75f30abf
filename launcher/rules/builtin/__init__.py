"""The built-in rules. To add one, write a `@rule` function here and a row in tests/launcher/rules/test_rules.py."""
