"""Code that runs at the start of a job's Python process, to apply rewrites as libraries are imported.

This folder goes on the job's PYTHONPATH. The job may use any interpreter, so everything here must run on Python 3.7
with only the standard library.
"""
