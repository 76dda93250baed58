"""DeepPoly: separate lower and upper planes, substituted back towards the input."""
