"""Whether the lanes of a job compile for their cards and fit them, and what the job would cost."""
