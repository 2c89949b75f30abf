"""The files that lanes leave in their output folders: arrays, provenance and model cards."""
