"""The ways to bound a property over one set of inputs."""
