"""From files to tokens and labels."""
