"""The results of runs as tables, charts and an HTML page."""
