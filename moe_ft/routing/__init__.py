"""Observing and steering routers."""
