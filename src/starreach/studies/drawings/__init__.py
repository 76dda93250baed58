"""Pictures of one sample that need the model, where reports need only rows."""
