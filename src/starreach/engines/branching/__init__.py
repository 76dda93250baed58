"""Branch and bound: one driver, and a tree for each way to split."""
