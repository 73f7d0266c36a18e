"""Study: the base model reads documents, and writes the questions and answers that teach them."""
