"""`reach`: the outputs of a model, or of a file, over a set of inputs."""

from typing import Any, Unpack

from starreach.base.keywords import lists_options
from starreach.engines.keywords import TuningKeywords
from starreach.engines.settings import Settings
from starreach.importers import load_model
from starreach.sets.star import Star, StarUnion


@lists_options([TuningKeywords], [Settings])
def reach(
    model: Any, star: Star, method: str = "star", **options: Unpack[TuningKeywords]
) -> Star | StarUnion:
    """A set that contains `model(x)` for every x in `star`, in the output's shape.

    `model` is a `Model` or the path of an ONNX file. `method` is "star", "interval", "star-lp",
    "deeppoly" or "exact-star", which gives a `StarUnion`.

    >>> import starreach as sr
    >>> low, high = sr.reach(sr.Dense([[1.0, -1.0]]), sr.Star.from_bounds([0, 0], [1, 2])).bounds()
    >>> low.round(9).tolist(), high.round(9).tolist()
    ([-2.0], [1.0])
    """
    return load_model(model).reach(star, method, **options)
