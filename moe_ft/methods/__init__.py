"""Choosing and preparing what trains."""
