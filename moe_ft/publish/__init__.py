"""Stock checkpoints, model cards and the Hub."""
