"""Documents: their text, their statements, and the questions that are written about them."""
