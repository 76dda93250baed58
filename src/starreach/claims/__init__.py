"""From a model, data and options to what exactly will be proved."""
