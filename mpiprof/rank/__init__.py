"""The supervisor that runs in place of each rank."""
