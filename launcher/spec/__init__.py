"""From a YAML file and its overrides to a graph of validated tasks."""
