"""`harden`: what it takes, and what it refuses before any training.

This module needs no PyTorch. The run itself is in `fine_tuning`.
"""

import os
from collections.abc import Callable, Iterable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

import onnx

from starreach.base import clock
from starreach.base.errors import InputError
from starreach.base.files import check_replaceable, head
from starreach.claims.input_preparation import data_for
from starreach.claims.options import split_options
from starreach.datasets.options import NoSuchSplitError
from starreach.importers import load_model
from starreach.importers.onnx.file import external_files
from starreach.perturbations import Perturbation, listed
from starreach.studies.study import Study
from starreach.training.records import SIGNATURE, Hardening, HardeningSettings
from starreach.training.weights import onnx_part

Loaded = TypeVar("Loaded")
_KIND = "a model that harden wrote, so it is never overwritten"


def harden(
    model: Any,
    data: Any,
    perturbation: Perturbation,
    *,
    out: str | os.PathLike[str],
    minutes: float = 10.0,
    steps: int | None = None,
    validation: float = 0.1,
    max_drop: float = 3.0,
    batch_size: int = 16,
    learning_rate: float = 0.03,
    fix: str | Sequence[str] = (),
    seed: int = 0,
    **options: Any,
) -> Hardening:
    """Fine-tunes a model until it is provable under a perturbation, and writes it as ONNX.

    The file has the same graph with new weights. Hardening needs PyTorch. After Ctrl-C it returns,
    with the best weights so far in `out`.

    Args:
        model: An ONNX file, or a model that holds one, as `load_model` gives.
        data: A `Dataset`, or what `load_dataset` takes. Of data with splits, only the training
            split is used.
        perturbation: One set at one ε, or one chain.
        out: The file to write. Only an earlier result of `harden` is replaced, and never by
            unhardened weights that do worse.
        minutes: The time budget, checks included.
        steps: The most steps to take. By default that is 100 epochs, and at least 1,000.
        validation: The share of the samples that is not trained on, and chooses the weights.
        max_drop: The most points of accuracy that the written weights may lose on the data.
        batch_size: The samples in a step.
        learning_rate: As a share of each tensor's size.
        fix: The names of tensors to leave as they are, with * for any text.
        seed: It fixes the validation samples and the order of training.
        **options: Those of `verify`, such as `threshold` or `progress`. The method is "star" by
            default.

    Returns:
        The accuracy and certified accuracy before and after, and what was written.

    Raises:
        InputError: The model has no weights to train, the data has a test split but no training
            split, or writing `out` would lose a file.

    Example:
        >>> import starreach as sr
        >>> model = sr.case_studies.model_path("vowels_lstm")
        >>> data = sr.case_studies.vowels("train")
        >>> result = sr.harden(model, data, sr.MFAI(0.1), out="hard.onnx")  # doctest: +SKIP
        >>> result.after.certified_accuracy > result.before.certified_accuracy  # doctest: +SKIP
        True
    """
    start, out = clock.now_with_set_up(), Path(out)
    settings = HardeningSettings(
        minutes=minutes,
        steps=steps,
        validation=validation,
        max_drop=max_drop,
        batch_size=batch_size,
        learning_rate=learning_rate,
        fix=[fix] if isinstance(fix, str) else list(fix),
        seed=seed,
    )
    if len(perturbations := listed(perturbation)) > 1:
        raise InputError("harden takes one perturbation at one eps; chain kinds to have them all")
    options = {"method": "star"} | options
    reading, method = split_options(options)
    model = load_model(model)
    check_destination(out, (source := onnx_part(model)).path, [data])
    extras = model.for_data(None).sample_inputs
    data = training_split(lambda split: data_for(data, reading, extras, split))
    study = Study(model, data, perturbations, reading, method)

    from starreach.training.fine_tuning import FineTuning

    def is_earlier_result(path: Path) -> bool:
        if not head(path).startswith(SIGNATURE):
            return False
        # A model that came as a proto has no path, and may have been read from this very file.
        if source.path is None and onnx.load(path, "protobuf") == onnx.load_from_string(
            source.content
        ):
            raise InputError(f"{path} is an input, which is never overwritten; choose another name")
        return True

    run = FineTuning(study, study.perturbations[0], settings, options, out, start)
    check_replaceable(out, _KIND, is_earlier_result)
    return run.run()


def training_split(load: Callable[[str | None], Loaded]) -> Loaded:
    """Loads the training split, or all of data that has no splits. The default would be the test.

    Args:
        load: Loads the split of this name.
    """
    try:
        return load("train")
    except NoSuchSplitError as error:
        if error.splits:
            raise InputError(
                f"the data has no train split, only {' and '.join(error.splits)}; give training "
                "data, or choose a split yourself with `split=` when you load it"
            ) from None
    return load(None)


def check_destination(out: Path, model: str | Path | None, others: Iterable[object]) -> None:
    """Refuses an `out` that cannot be written or is an input, before anything is loaded.

    Args:
        out: The file to write.
        model: The model's file, whose external data is an input too.
        others: The other inputs. Those that are not paths are passed over.
    """
    if find_spec("torch") is None:
        raise InputError("hardening needs PyTorch: install starreach with its `train` extra")
    files = [model, *external_files(Path(model))] if model and out.exists() else []
    check_replaceable(out, _KIND, lambda path: True, [*files, *others])
    if not os.access(out.parent, os.W_OK):
        raise InputError(f"cannot write {out}: its folder is read-only")
