"""Results: the rows that studies produce, and the folders that keep them from run to run."""
