"""`starreach signoff` and `sr.signoff`: run a plan's requirements, and write their outcomes.

Both live beside the command line because a plan's keys are the flags of `verify`.
"""

import argparse
import warnings
from collections import defaultdict
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from starreach import __version__
from starreach.base.errors import InputError
from starreach.base.reading import reading
from starreach.claims.options import DECLARED, split_options
from starreach.cli import arguments as shared
from starreach.cli import verify as verify_command
from starreach.cli.perturb import read_perturbations
from starreach.cli.plan import PlannedRequirement, in_requirement, read_plan
from starreach.cli.terminal import complain, say

if TYPE_CHECKING:
    from starreach.claims.claim import Claim
    from starreach.reports.signoff import SignOff

#: The options that a run may set over the plan's. None of them changes what is claimed.
_EFFORT = ("timeout", "jobs", "scheduler")


class _Checked(NamedTuple):
    """What a requirement is to prove, the keys of its rows, and the percentages to meet."""

    claim: "Claim"
    keys: set[tuple[Any, ...]]
    floors: dict[str, float]


def signoff(plan: str | Path, out: str | Path, **options: Any) -> "SignOff":
    """Run a plan, and give each of its requirements the outcome met, failed or undecided.

    Every requirement is checked before the first query runs. A second call with the same folder
    runs only what is missing, also after the plan has been edited.

    Args:
        plan: The plan's TOML file.
        out: The folder for `report.html`, `junit.xml` and each requirement's results.
        options: Any of `timeout`, `jobs`, `scheduler`, `isolate` and `progress`, as in `verify`.
            They take the place of the plan's own.

    Returns:
        The outcomes. `status` is 0 if all are met, 3 if any has failed, and otherwise 4.

    Raises:
        InputError: The plan or a file that it names cannot be used, or leaves a choice open.

    Example:
        >>> import pathlib, tempfile, numpy as np, starreach as sr
        >>> data = sr.case_studies.vowels()
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     np.savez(f"{folder}/one.npz", x=data.sequences[:1], y=[0])
        ...     plan = pathlib.Path(folder, "plan.toml")
        ...     _ = plan.write_text(f'''version = 1
        ...         [[requirement]]
        ...         name = "A sensor that is 1% off"
        ...         model = '{sr.case_studies.model_path("vowels_lstm")}'
        ...         data = "one.npz"
        ...         perturb = "sfai:1%"
        ...         accuracy = 100''')
        ...     sr.signoff(plan, f"{folder}/out").requirements[0].outcome
        'met'
    """
    if unknown := options.keys() - {*_EFFORT, "isolate", "progress"}:
        raise InputError(f"signoff takes no option {min(unknown)!r}; state it in the plan")
    split_options(options)
    planned, out = read_plan(plan), Path(out)
    from starreach.api import verify
    from starreach.reports import signoff as stored
    from starreach.reports.requirements import Requirement

    stored.check_signoff_folder(out)
    with reading(planned.path):
        checked = _check_all(planned.requirements, options)
    requirements: list[Requirement] = []
    with stored.open_signoff_folder(out):
        for each, (claim, keys, floors) in zip(planned.requirements, checked, strict=True):
            if options.get("progress"):
                say(f"requirement {len(requirements) + 1} of {len(checked)}: {each.name}")
            with in_requirement(each.name):
                # The inputs are read again, so that only one requirement's are in memory.
                *inputs, keywords = _call(each, options)
                folder = stored.results_folder(out, each.name, claim, keys)
                report = verify(*inputs, **keywords, out=folder)
            requirements.append(Requirement(each.name, report, floors, each.files))
            if options.get("progress"):
                say(f"outcome: {requirements[-1].outcome}", "")
        models = dict.fromkeys(Path(each.arguments.model).name for each in planned.requirements)
        result = stored.SignOff(
            requirements=requirements,
            folder=out,
            title=planned.title or f"Sign-off of {' and '.join(models)}",
            plan={"name": planned.path.name, "sha256": planned.sha256, "text": planned.text},
            date=datetime.now(UTC).isoformat(timespec="seconds"),
            version=__version__,
        )
        result.save()
    return result


def _call(planned: PlannedRequirement, options: dict[str, Any]) -> tuple[Any, Any, Any, Any]:
    """Load a requirement's model, data and perturbations, and give the keywords of `verify`."""
    arguments = planned.arguments
    perturbations = read_perturbations(arguments)
    keywords = shared.options(arguments) | options
    if "title" in arguments:
        keywords["title"] = arguments.title
    return *shared.inputs(arguments), perturbations, keywords


def _check_all(requirements: list[PlannedRequirement], options: dict[str, Any]) -> list[_Checked]:
    """Check every requirement, and settle the names of the classes for those that need them.

    A recording in which a word must never fire has no labels. So a requirement that names a class
    and gives no `classes` takes those that another one's labels have settled for the same model.
    """
    checked: dict[str, _Checked] = {}
    known: dict[str, set[tuple[str, ...]]] = defaultdict(set)
    for each in sorted(requirements, key=_lacks_classes):
        given = vars(each.arguments)
        orders = known[repr([given["model"], given.get("output")])]
        if _lacks_classes(each):
            word = given["never"].strip().casefold()
            if len(having := [names for names in orders if word in map(str.casefold, names)]) == 1:
                given["classes"] = list(having[0])
        checked[each.name] = _check(each, options)
        if classes := checked[each.name].claim.classes:
            orders.add(tuple(classes))
    return [checked[each.name] for each in requirements]


def _lacks_classes(planned: PlannedRequirement) -> bool:
    """Tell whether a requirement bars a class by a word, and does not list the classes."""
    given = vars(planned.arguments)
    return "classes" not in given and not given.get("never", "0").strip().isdecimal()


def _check(planned: PlannedRequirement, options: dict[str, Any]) -> _Checked:
    """Prepare a requirement as `verify` will, so that whatever it would refuse shows now."""
    from starreach.studies.study import Study

    with in_requirement(planned.name), warnings.catch_warnings(action="ignore"):
        model, data, perturbations, keywords = _call(planned, options)
        study = Study(model, data, perturbations, *split_options(keywords), divides=True)
        claim, floors = study.claim("verify"), verify_command.floors(planned.arguments)
        if "accuracy" in floors and not claim.has_accuracy:
            if "require_accuracy" not in planned.inherited or "pr" not in floors:
                raise InputError(verify_command.NO_ACCURACY)
            del floors["accuracy"]  # It is a default for the requirements that have labels.
    keys = {(c.sample, p.name, p.options, p.eps) for c in study.cases for p in study.perturbations}
    return _Checked(claim, keys, floors)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("plan", metavar="PLAN", type=Path, help="a TOML file of requirements")
    text = "a folder to start or resume, for report.html, junit.xml and the results"
    parser.add_argument("--out", metavar="DIR", type=Path, required=True, help=text)
    add = shared.section(parser, "in place of the plan's own").add_argument
    for name in _EFFORT:
        option = DECLARED[name]
        add(f"--{name}", type=option.parse, metavar=option.metavar, help=option.help)
    parser.epilog = (
        "The exit status is 0 if every requirement is met, 3 if one would fail even with every\n"
        "open query proved, and otherwise 4. A plan's keys are the flags of starreach verify:\n\n"
        '  version = 1\n  model = "kws.tflite"\n  data = "clips"\n\n  [[requirement]]\n'
        '  name = "Any gain within 6 dB"\n  perturb = "gain:6"\n  accuracy = 95    # or pr = 95'
    )


def run(arguments: argparse.Namespace) -> int:
    options = {name: value for name, value in vars(arguments).items() if name in _EFFORT}
    options |= {"progress": True} | ({"isolate": True} if arguments.in_worker else {})
    result = signoff(arguments.plan, arguments.out, **options)
    say(*str(result).split("\n"), f"report: {result.folder / 'report.html'}")
    for each in result.requirements:
        if each.reasons:
            complain(f"{each.outcome}: {each.name}: {each.reasons[0]}")
    return result.status
