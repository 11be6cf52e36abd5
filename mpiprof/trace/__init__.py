"""The tables, the clocks and the run directory."""
