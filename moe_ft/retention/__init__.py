"""Keeping what the base model knew."""
