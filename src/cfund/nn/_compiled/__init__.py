"""`nn.compile`: deciding when a model's call can run from a plan, and running it."""
