"""Benchmarks against peers, and the routing studies. Run each from the repository's root with `python -m`."""
