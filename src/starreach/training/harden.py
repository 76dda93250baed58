"""`harden`: what it takes, and what it refuses before any work."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

from starreach.base import clock
from starreach.base.errors import InputError
from starreach.claims import input_preparation as feeding
from starreach.claims.options import split_options
from starreach.importers import load_model
from starreach.importers.onnx.file import external_files
from starreach.perturbations import Perturbation
from starreach.perturbations.asking import listed
from starreach.studies.study import Study
from starreach.training.plans import Hardening, Plan
from starreach.training.weights import onnx_parts

Loaded = TypeVar("Loaded")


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
    """Fine-tune a model to be provable under a perturbation, and write it to the ONNX file `out`.

    The file has the same graph with new weights. It needs PyTorch. After Ctrl-C it returns, with
    the best weights so far in `out`.

    minutes: the time budget, checks included.
    steps: the most steps to take. None is 100 epochs, and at least 1,000.
    validation: the share of the samples that is not trained on, and chooses the weights.
    max_drop: the set is shrunk while training accuracy is this many points under the model's own.
    learning_rate: as a share of each tensor's size.
    fix: names of tensors to leave as they are, with * for any text.
    options: those of `verify`, such as `threshold` or `progress`. The method is "star" by default.

    >>> import starreach as sr
    >>> model, data = sr.case_studies.model_path("vowels_lstm"), sr.case_studies.vowels("train")
    >>> result = sr.harden(model, data, sr.MFAI(0.1), out="hard.onnx")  # doctest: +SKIP
    >>> result.after.certified_accuracy > result.before.certified_accuracy  # doctest: +SKIP
    True
    """
    start = clock.now_with_set_up()
    plan = Plan(
        minutes=minutes,
        steps=steps,
        validation=validation,
        max_drop=max_drop,
        batch_size=batch_size,
        learning_rate=learning_rate,
        fix=[fix] if isinstance(fix, str) else list(fix),
        seed=seed,
    )
    perturbation, *others = listed(perturbation)
    if others:
        raise InputError("harden takes one perturbation at one eps; chain kinds to have them all")
    options = {"method": "star"} | options
    reading, settings = split_options(options)
    check_destination(Path(out), model, [data])
    model = load_model(model)
    extras = model.for_data(None).sample_inputs
    data = training_split(lambda split: feeding.data_for(data, reading, extras, split))
    study = Study(model, data, [perturbation], reading, settings)

    from starreach.training.tuning import Tuning

    return Tuning(study, perturbation, plan, options, Path(out), start).run()


def training_split(load: Callable[[str | None], Loaded]) -> Loaded:
    """Data that has splits would give its test split by default."""
    with suppress(InputError):
        return load("train")
    return load(None)


def check_destination(out: Path, model: object, others: Iterable[object]) -> None:
    """`out` must be a file that can be made, and no input. `others` may be paths."""
    if find_spec("torch") is None:
        raise InputError("hardening needs PyTorch: install starreach with its `train` extra")
    if out.is_dir() or not os.access(out.parent, os.W_OK) or not out.parent.is_dir():
        raise InputError(f"{out}: `out=` must name a file in a folder that can be written to")
    if not out.exists():
        return
    models = _paths([model, *(part.path for part in onnx_parts(model))])
    paths = [*models, *(file for path in models for file in external_files(path)), *_paths(others)]
    if any(path.exists() and out.samefile(path) for path in paths):
        raise InputError(f"{out} is an input, which is never overwritten; give another `out=`")
    # Loaded data, and the clips that a folder or a list names, do not come as paths.
    if out.suffix.lower() != ".onnx" and out.stat().st_size:
        raise InputError(f"{out} is no .onnx file, so it is never overwritten; give another `out=`")


def _paths(values: Iterable[object]) -> list[Path]:
    return [Path(each) for each in values if isinstance(each, str | os.PathLike)]
