"""What is asked of a model: input sets and output properties."""
