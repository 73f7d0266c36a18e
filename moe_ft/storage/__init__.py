"""Checkpoints in and out, and quantised stacks of experts."""
