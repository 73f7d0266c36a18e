"""Measuring what was learned and what was lost."""
