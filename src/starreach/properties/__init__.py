"""What is asked of a model's outputs: linear properties, and the goals that make them."""
