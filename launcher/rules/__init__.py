"""Rules decide the environment variables, XLA flags and rewrites that a task needs on its cards.

A rewrite is a change to a library's settings, such as lalamo's activation dtype, made as the job imports the library.
"""
