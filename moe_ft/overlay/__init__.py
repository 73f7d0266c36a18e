"""What trains on top of the frozen base."""
