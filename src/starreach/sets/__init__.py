"""Star sets, their unions, and the affine forms and predicates that they are made of."""
