"""What a model is: its layers, routers and experts, and what changes when it grows."""
