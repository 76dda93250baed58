"""The claim: one record of everything that a verdict depends on.

A run prints its claim before the first query, every report starts with it, and its JSON form is
the key of a results folder. To make a verdict depend on something new, add one `_fact` field to
`Claim`. The JSON form, the comparison and the sentences all follow from the fields.
"""

# ruff: noqa: RUF009 (`_fact` returns a dataclass field)

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import MISSING, Field, asdict, dataclass, field, fields, replace
from functools import partial
from typing import Any, Self

from starreach.base.errors import InputError
from starreach.base.text import one_line
from starreach.engines.settings import TEST, Settings
from starreach.model.layout import Layout
from starreach.perturbations import Perturbation

#: More time or more workers change no finished row, and each row records its own timeout.
_EFFORT = ("timeout", "jobs")
_MOST_NAMES = 12
#: A folder from before these fields has lost nothing by their absence.
_UNMISSED = frozenset({"trace_sha256", "distribution"})


def recorded_settings(settings: Settings) -> dict[str, Any]:
    """Return the settings that belong to a claim, which are all but the time and the workers."""
    return {name: value for name, value in asdict(settings).items() if name not in _EFFORT}


def _fact(
    noun: str, sentence: str | Callable[[Any], str] = "", *, empty: Callable[[], Any] | None = None
) -> Any:
    """Declare a field of `Claim`.

    Args:
        noun: What a message calls the field, as in "another <noun>".
        sentence: A template or a function that words a value, in a line for each sentence. An
            empty value has none.
        empty: Makes the default of a list or a mapping. Other fields default to None.
    """
    words = sentence.format if isinstance(sentence, str) else sentence
    return field(default_factory=empty or type(None), metadata={"noun": noun, "words": words})


def _front_end(settings: Mapping[str, Any]) -> str:
    def word(value: Any) -> str:
        return f"({len(value)} values)" if isinstance(value, list) else str(value)

    listed = ", ".join(f"{name} = {word(value)}" for name, value in settings.items())
    return f"Audio reaches the model through an MFCC front end with {listed}."


def _kernels(names: list[str]) -> str:
    if len(names) == 1:
        return f"They are for its {names[0]} kernels alone."
    return f"A proof holds under each of its kernel sets: {', '.join(names)}."


def _quantiser(codes: Mapping[str, Any]) -> str:
    who = "The file" if codes["in_file"] else "The application"
    how = (
        "rounds to the nearest"
        if codes["rounding"] == "nearest"
        else "truncates, as a C cast does, to its"
    )
    return (
        f"{who} {how} {codes['dtype']} code at the input, with the scale {codes['scale']:g} and "
        f"the zero point {codes['zero_point']}."
    )


def _stream(stream: Mapping[str, Any]) -> str:
    unit = "frames of the front end" if stream["after_front_end"] else "samples or time steps"
    return (
        f"The model runs as a stream, on a window of {stream['window']} {unit} every "
        f"{stream['hop']}, after {stream['pad']} zeros."
    )


def _fixed_inputs(inputs: Mapping[str, Any]) -> str:
    def clause(name: str, source: Mapping[str, Any]) -> str:
        subject = f"the state {name} starts at" if source.get("state") else f"the input {name} is"
        if "from_data" in source:
            return f"{subject} each sample's array {source['from_data']}"
        if "length_of_axis" in source:
            return f"{subject} each sample's length"
        if "sha256" in source:
            return f"{subject} the given array (SHA-256 {source['sha256'][:12]})"
        return f"{subject} {source['value']:g}"

    clauses = "; ".join(clause(name, source) for name, source in inputs.items())
    return f"With no noise on them, {clauses}."


def _sets(sets: Mapping[str, Mapping[str, Any]]) -> str:
    """Give a line for each set, with its sizes in the place of ε."""
    return "\n".join(
        each["sentence"].replace("ε", " or ".join(each["sizes"]) or "ε") for each in sets.values()
    )


def _classes(names: list[str]) -> str:
    shown = names if len(names) <= _MOST_NAMES else [*names[: _MOST_NAMES - 2], "...", names[-1]]
    return f"The labels of the outputs are, in order: {', '.join(shown)}."


def _threshold(band: list[float]) -> str:
    off, on = band
    if off < on:
        return f"Class 1 starts at a score above {on:g}, and ends at {off:g}."
    return f"A score above {on:g} is class 1, and any other is class 0."


def _firing(goal: str, band: list[float]) -> str:
    """Word the threshold of a goal that bars a class. Class 0 of a single score lies under it."""
    off, on = band
    if "(output 0) never fires" not in goal or "by its own score" in goal:
        return f"The class fires when the score is above {on:g}."
    start = f", and at the start until it is above {on:g}" * (off < on)
    return f"The class fires when the score is {off:g} or less{start}."


def _distribution(name: str) -> str:
    shape = "normal, cut off at the ends of their ranges, which are three deviations out,"
    return (
        f"Parameters are independent and {name if name == 'uniform' else shape} in the units that "
        "a counterexample shows.\nA level that goes down to silence counts by its amplitude, a "
        "phase is uniform, and the cases of a set are equally likely."
    )


def _method(settings: Mapping[str, Any]) -> str:
    if settings.get("method") == TEST:
        return "The model is only run: on every case of a finite set, and at points of any other."
    covered = "exact real arithmetic"
    if settings.get("arithmetic") == "float32":
        covered += " and the rounding of a float32 execution"
    return f"Proofs use the method {settings.get('method', 'auto')}, and cover {covered}."


def _enumeration(settings: Mapping[str, Any]) -> str:
    slack = settings.get("slack", Settings.slack)
    return (
        "A proof runs the file on every input that a set can give it, and a tie fails. It covers "
        f"any front end that is within {slack:g} of a step of the exact one."
    )


@dataclass(frozen=True, kw_only=True)
class Claim:
    """What a run proves, and about what. Every value is plain JSON data.

    Example:
        >>> claim = Claim(layout="bt", sample_rate=8000)
        >>> claim.sentences()
        ['The sample rate is 8000 Hz.', 'The model has the input axes: batch, time.']
        >>> claim.difference(Claim(layout="bt"))
        'another sample rate (8000, not none)'
    """

    #: "verify", "radius" or "probability".
    kind: str | None = _fact("command")
    #: The hash of the model's own file, as sha256sum gives it. A model with no file has its digest.
    model_sha256: str | None = _fact("model", "The model's SHA-256 is {}.")
    runtime: str | None = _fact("runtime", "Answers and counterexamples are those of {}.")
    #: The next five are as in `Model.provenance`.
    kernels: list[str] = _fact("runtime", _kernels, empty=list)
    quantiser: dict[str, Any] | None = _fact("runtime", _quantiser)
    front_end: dict[str, Any] | None = _fact("front end", _front_end)
    stream: dict[str, Any] | None = _fact("stream", _stream)
    fixed_inputs: dict[str, Any] = _fact("choice of other inputs", _fixed_inputs, empty=dict)
    outputs: list[str] = _fact(
        "choice of outputs",
        lambda v: f"The goal is about the output {', '.join(map(repr, v))}.",
        empty=list,
    )
    #: `Model.digest()`, which also covers what was put around the file, and models with no file.
    model_digest: str | None = _fact("model")
    #: A hash of the traced graphs, for a model with a user's own code.
    trace_sha256: str | None = _fact("model")
    data_sha256: str | None = _fact("data set")
    samples: int | None = _fact("data set", "The data has {} samples.")
    #: A sentence for each way in which recordings were resampled, mixed down or padded.
    conversions: list[str] = _fact("conversion of the data", "\n".join, empty=list)
    sample_rate: int | None = _fact("sample rate", "The sample rate is {} Hz.")
    layout: str | None = _fact(
        "layout", lambda v: f"The model has the input axes: {Layout(v).words}."
    )
    #: The label of each output. None where no labels are compared.
    classes: list[str] | None = _fact("order of classes", _classes)
    goal: str | None = _fact("property", "The goal is that {}.")
    #: Where class 1 ends and where it starts, for a single score.
    threshold: list[float] | None = _fact("threshold", _threshold)
    #: By `set_key`, the records of `set_facts`. A folder may gain sets, and further sizes of a set,
    #: but one key never stands for two.
    sets: dict[str, dict[str, Any]] = _fact("set", _sets, empty=dict)
    settings: dict[str, Any] = _fact("choice of settings", _method, empty=dict)
    #: "uniform" or "normal", for a probability.
    distribution: str | None = _fact("distribution", _distribution)
    precision: float | None = _fact(
        "precision", "A bracket is tight once its two bounds are within the ratio 1 + {:g}."
    )
    #: The fields that the release which stored this claim did not record. They match any value.
    unrecorded: frozenset[str] = frozenset()

    @staticmethod
    def set_key(name: str, options: str) -> str:
        """Return the key in `sets` for the rows with this `perturbation` and these `options`."""
        return f"{name} {options}".strip()

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """Rebuild a claim from a manifest. Absent fields are unrecorded, and others are ignored."""
        names = {fact.name for fact in _FACTS}
        given = {name: stored[name] for name in names & stored.keys()}
        return cls(**given, unrecorded=frozenset(names - given.keys()))

    def to_json(self) -> dict[str, Any]:
        """Return the recorded fields, as they stand at the top level of a manifest."""
        return {fact.name: getattr(self, fact.name) for fact in self._recorded()}

    def _recorded(self) -> Iterator[Field[Any]]:
        return (fact for fact in _FACTS if fact.name not in self.unrecorded)

    @property
    def has_accuracy(self) -> bool:
        """Whether the model's answers are compared with labels or with targets."""
        return self.classes is not None or " of its target" in (self.goal or "")

    @property
    def _is_enumerated(self) -> bool:
        return bool(self.quantiser) and self.settings.get("method") == "auto"

    def sentences(self) -> list[str]:
        """Say in plain words what is claimed."""
        special: dict[str, Callable[[Any], str]] = {}
        if self._is_enumerated:
            special["settings"] = _enumeration
        if self.goal and ") never fires" in self.goal:
            special["threshold"] = partial(_firing, self.goal)
        facts = [
            (special.get(fact.name, fact.metadata["words"]), getattr(self, fact.name))
            for fact in self._recorded()
        ]
        return [line for words, value in facts if value for line in words(value).splitlines()]

    def not_covered(self) -> list[str]:
        """Say in plain words what a reader might take the claim to cover, and it does not."""
        lines = ["Nothing is claimed of other samples, or of disturbances outside the stated sets."]
        only_runs = self._is_enumerated or self.settings.get("method") == TEST
        if self.settings.get("arithmetic", "real") == "real" and not only_runs:
            lines.append(
                "The rounding of a floating-point execution is measured at a few points of each "
                "proved set, but is not proved to be harmless."
            )
        if not self.has_accuracy:
            lines.append("The goal uses no labels or targets, so it does not show accuracy.")
        if self.front_end:
            lines.append("Another implementation of the front end may give other features.")
            if length := self.front_end.get("clip_length"):
                lines.append(f"The front end cuts off all but the first {length} samples it gets.")
        if self.runtime:
            lines.append("A converted or quantised copy of the model's file is another model.")
        if self.kernels:
            lines.append(
                "Other kernels, such as those of another processor, of TFLite Micro or of an "
                "accelerator, may round differently."
            )
        unknown = (fact for fact in _FACTS if fact.name in self.unrecorded - _UNMISSED)
        if nouns := list(dict.fromkeys(fact.metadata["noun"] for fact in unknown)):
            lines.append(f"These results were stored with no record of the {', '.join(nouns)}.")
        return lines

    def difference(self, other: "Claim") -> str | None:
        """Name the first thing in which this claim differs from `other`.

        Returns:
            A phrase that ends "the folder holds results for ...", or None if rows of the two
            claims may stand in one table. Sets that only one of them has are no difference.
        """
        for fact in self._recorded():
            if fact.name in other.unrecorded:
                continue
            ours, theirs = getattr(self, fact.name), getattr(other, fact.name)
            if fact.name == "sets":
                for key in ours:
                    if key in theirs and ours[key]["identity"] != theirs[key]["identity"]:
                        return f"another set called {key}, with other code, defaults or recordings"
                continue
            if fact.name == "settings":  # One that a claim lacks was at its default.
                ours, theirs = (recorded_settings(Settings()) | each for each in (ours, theirs))
            if isinstance(ours, dict) and isinstance(theirs, dict):
                names = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
                ours, theirs = ({name: each.get(name) for name in names} for each in (ours, theirs))
            # A user's subclass may take the digest of one of our own models, which are not traced.
            if ours != theirs and not (fact.name == "trace_sha256" and None in (ours, theirs)):
                is_hash = fact.name.endswith(("sha256", "digest"))
                detail = "" if is_hash else f" ({_shown(ours)}, not {_shown(theirs)})"
                return f"another {fact.metadata['noun']}{detail}"
        return None

    def joined(self, other: "Claim") -> Self:
        """Return the claim of a folder that holds this one and gains rows of `other`.

        It has the sets of both, and takes from `other` what this one left unrecorded.
        """
        learnt = {name: getattr(other, name) for name in self.unrecorded}
        sets = self.sets | other.sets
        for key in self.sets.keys() & other.sets.keys():
            sizes = dict.fromkeys(self.sets[key]["sizes"] + other.sets[key]["sizes"])
            sets[key] = sets[key] | {"sizes": list(sizes)}
        learnt |= {"sets": sets, "unrecorded": self.unrecorded & other.unrecorded}
        return replace(self, **learnt)


_FACTS = [each for each in fields(Claim) if each.default is MISSING]


def claim_lines(claimed: Iterable[str], not_covered: Iterable[str]) -> list[str]:
    """Lay out the sentences of a claim for a terminal."""
    lines = ["claim:", *(f"  {line}" for line in claimed)]
    return list(map(one_line, [*lines, "not covered:", *(f"  {line}" for line in not_covered)]))


def model_facts(provenance: Mapping[str, Any], digest: str) -> dict[str, Any]:
    """Return the fields of a `Claim` for a model with this `provenance()` and `digest()`."""
    files, inputs = provenance["files"], dict[str, Any]()
    for number, file in enumerate(files, 1):
        where = f" of file {number}" if len(files) > 1 else ""
        inputs |= {name + where: source for name, source in file["fixed_inputs"].items()}
        for name, state in file["states"].items():
            inputs[name + where] = (state["first"] or {"value": 0.0}) | {"state": True}
    runtimes, outputs = dict.fromkeys(map(_runtime, files)), files[-1]["outputs"] if files else []
    if metric := provenance.get("reconstruction"):
        outputs = [f"the {metric} of {', '.join(outputs) or 'the output'} against the input"]
    return {
        "model_sha256": " and ".join(file["sha256"] for file in files) or digest,
        "runtime": " and ".join(runtimes) or None,
        "kernels": list(dict.fromkeys(name for f in files for name in f.get("kernels", ()))),
        "quantiser": files[0].get("quantiser") if files else None,
        "front_end": provenance["front_end"],
        "stream": provenance["stream"],
        "fixed_inputs": inputs,
        "outputs": outputs,
        "model_digest": digest,
    }


def _runtime(file: Mapping[str, Any]) -> str:
    entries = ", ".join(f"{k}={v}" for k, v in sorted(file.get("session_config", {}).items()))
    return f"{file['runtime']} {file['runtime_version']}" + (f" with {entries}" if entries else "")


def set_facts(perturbations: Iterable[Perturbation], *, sized: bool) -> dict[str, dict[str, Any]]:
    """Return the `sets` of a `Claim`.

    Args:
        perturbations: The sets, already tied to the data.
        sized: Whether each one's ε is part of the claim. For a radius it is only a first guess.

    Returns:
        By key, the set's `identity`, which covers its fields, recordings and code; a `sentence`
        about ε; and the `sizes` of ε in words.

    Raises:
        InputError: Two different sets would share their rows.
    """
    sets: dict[str, dict[str, Any]] = {}
    for each in perturbations:
        key, identity = Claim.set_key(each.name, each.options), each.identity()
        new = {"identity": identity, "sentence": each.sentence([]), "sizes": []}
        if (record := sets.setdefault(key, new))["identity"] != identity:
            raise InputError(f"two different sets are called {key}; give each its own name")
        if sized and (size := each.description.reading(each.eps)) not in record["sizes"]:
            record["sizes"].append(size)
    return sets


def _shown(value: object) -> str:
    return "none" if value is None or value == [] else str(value)
