"""From a description of a job to its launcher's command line."""
