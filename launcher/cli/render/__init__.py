"""Plans, runs and checks as text for a terminal, and as JSON."""
