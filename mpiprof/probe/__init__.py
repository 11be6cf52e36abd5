"""Runs inside the user's Python, as the package `_mpiprof_probe`. Standard library only."""
