"""The primitive operations that every model is unrolled into."""
