"""From a recipe and its data to an ONNX file."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from starreach.base.errors import InputError
from starreach.datasets import Dataset
from starreach.training.examples import AudioExamples, Examples
from starreach.training.export import to_onnx
from starreach.training.fit import Score, fit, score
from starreach.training.recipes import Recipe


def train(
    recipe: Recipe,
    training: Dataset,
    test: Dataset,
    out: Path,
    *,
    report: Callable[[int, Score], object] = lambda epoch, score: None,
) -> Score:
    """Write the last epoch's network to `out`, and return its score on `test`.

    The test data has no part in training. On one kind of processor and one version of PyTorch,
    the file depends only on the recipe and the training data.
    """
    if training.class_names != test.class_names:
        raise InputError(
            f"the training data has the classes {training.class_names}, "
            f"but the test data has {test.class_names}"
        )
    seen, unseen = (
        AudioExamples(data, recipe.front_end) if recipe.front_end else Examples(data)
        for data in (training, test)
    )
    names = training.class_names or tuple(map(str, range(np.max(seen.labels.numpy()) + 1)))
    if (wanted := training.sequences[0].shape[1:]) != (found := test.sequences[0].shape[1:]):
        raise InputError(
            f"a step of the training data has the shape {list(wanted)}, and one of the test data "
            f"{list(found)}"
        )
    if (largest := int(unseen.labels.max())) >= len(names):
        raise InputError(f"the test data has the label {largest}, which the training data lacks")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # more are no faster at this size, and would reorder the sums
    try:
        network = fit(recipe, seen, len(names), report)
    finally:
        torch.set_num_threads(threads)
    out.write_bytes(to_onnx(network, recipe.front_end, names).SerializeToString())
    return score(network, unseen, recipe.defence.final_db if recipe.defence else None)
