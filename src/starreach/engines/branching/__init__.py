"""Branch and bound over the star: cut the state along its main direction, or halve an input."""
