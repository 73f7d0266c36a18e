"""Arguments, the trainer, and the whole run from settings to report."""
