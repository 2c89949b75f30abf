"""`launch doctor`: what this machine or a site has, and what would stop a job there."""
