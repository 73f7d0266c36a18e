"""Reads a PDF in the order in which it was written, which keeps columns and table rows together."""
