"""From raw files to the tables and outputs of a run."""
