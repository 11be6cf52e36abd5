"""Plans a job, starts it and waits for it."""
