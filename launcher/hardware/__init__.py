"""GPUs: the catalog of known cards, the probes that find those in a machine, and the choice of cards for a task."""
