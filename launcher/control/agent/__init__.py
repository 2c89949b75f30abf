"""The far side of the SSH backend. It lives as long as one link, and no run depends on it."""
