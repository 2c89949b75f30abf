"""One module for each verb, which parses its arguments, calls `control`, and prints."""
