"""Checks whether profiling will work on this machine."""
