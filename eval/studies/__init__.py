"""Small MoEs trained from scratch, to measure design choices. Run `python -m eval.studies STUDY --data FILE...`."""
