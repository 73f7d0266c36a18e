"""A run's folder: whose files are whose, locking, overwriting and resuming."""
