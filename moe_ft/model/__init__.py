"""Finding a model's routers and experts, and running it with an overlay."""
