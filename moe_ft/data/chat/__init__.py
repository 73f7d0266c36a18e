"""From a conversation to the text that the model reads and writes in service."""
