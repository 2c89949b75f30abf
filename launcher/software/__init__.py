"""The Python interpreter that a job will run, its installed packages, and the CUDA toolkits on the machine."""
