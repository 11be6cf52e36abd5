"""From a run's tables to files and text for people."""
