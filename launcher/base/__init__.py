"""Errors, typed records, YAML text, units and files. It imports nothing else of the launcher."""
