"""Branch and bound over the star: the state is cut along its main direction, or an input is halved."""
