"""Lists every code vector that a set of inputs can give to a statically quantised model.

Such a model sees its features only as integer codes, so along one or two parameters it gets
finitely many inputs, and running them all is a proof. `scalar_program` writes the features as a
function of the parameters, `affine_forms` bounds that on a box, and `cells` splits the parameters'
range and lists the vectors of each part. `studies.enumeration` runs them. docs/enumeration.md has
the derivation.
"""
