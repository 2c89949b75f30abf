"""The rules. A new workaround is one `@rule` function in one of these modules, and a row in its test."""
