"""How a model runs: devices, batches, experts, attention and the head."""
