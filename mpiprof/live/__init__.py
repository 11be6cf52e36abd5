"""Looks at a job that is still running, and asks things of it."""
