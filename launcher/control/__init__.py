"""What the verbs do: plan, submit, watch, resume, cancel and collect garbage. Nothing here prints."""
