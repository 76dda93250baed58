"""What to ask: a model and data made ready, the goal, and the order of queries for a sample."""
