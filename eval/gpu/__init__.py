"""The GPU path: the checks for a real card, and two ways to exercise it without one."""
