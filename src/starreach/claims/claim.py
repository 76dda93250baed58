"""The claim: one record of everything that a verdict depends on.

A run prints its claim before the first query, every report starts with it, and its JSON form is
the key of a results folder. To make a verdict depend on something new, add one `_fact` field to
`Claim`. The JSON form, the comparison and the sentences all follow from the fields.
"""

# ruff: noqa: RUF009 (`_fact` returns a dataclass field)

from collections.abc import Callable, Iterator, Mapping
from dataclasses import MISSING, Field, asdict, dataclass, field, fields, replace
from typing import Any, Self

from starreach.engines.settings import Settings

_AXES = {"b": "batch", "t": "time", "f": "feature", "1": "a unit axis"}
#: More time or more workers change no finished row, and each row records its own timeout.
_EFFORT = ("timeout", "jobs")
_MOST_NAMES = 12


def input_axes(layout: str) -> str:
    """Spell out a layout.

    >>> input_axes("bt")
    'batch, time'
    """
    return ", ".join(_AXES.get(letter, letter) for letter in layout)


def recorded_settings(settings: Settings) -> dict[str, Any]:
    """Return the settings that belong to a claim, which are all but the time and the workers."""
    return {name: value for name, value in asdict(settings).items() if name not in _EFFORT}


def _fact(
    noun: str, sentence: str | Callable[[Any], str] = "", *, empty: Callable[[], Any] | None = None
) -> Any:
    """Declare a field of `Claim`.

    Args:
        noun: What a message calls the field, as in "another <noun>".
        sentence: A template or a function that words a value. An empty value has no sentence.
        empty: Makes the default of a list or a mapping. Other fields default to None.
    """
    words = sentence.format if isinstance(sentence, str) else sentence
    return field(default_factory=empty or type(None), metadata={"noun": noun, "words": words})


def _classes(names: list[str]) -> str:
    shown = names if len(names) <= _MOST_NAMES else [*names[: _MOST_NAMES - 2], "...", names[-1]]
    return f"The labels of the outputs are, in order: {', '.join(shown)}."


def _threshold(band: list[float]) -> str:
    off, on = band
    if off < on:
        return f"Class 1 starts at a score above {on:g}, and ends at {off:g}."
    return f"A score above {on:g} is class 1, and any other is class 0."


def _method(settings: Mapping[str, Any]) -> str:
    covered = "exact real arithmetic"
    if settings.get("arithmetic") == "float32":
        covered += " and the rounding of a float32 execution"
    return f"Proofs use the method {settings.get('method', 'auto')}, and cover {covered}."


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

    #: "verify" or "radius".
    kind: str | None = _fact("command")
    #: The hash of the model's own file, as sha256sum gives it. None for a model with no file.
    model_sha256: str | None = _fact("model", "The model's file has the SHA-256 {}.")
    runtime: str | None = _fact("runtime", "Answers and counterexamples are those of {}.")
    front_end: str | None = _fact("front end", "Audio reaches the model through {}.")
    stream: str | None = _fact("stream", "The model runs as a stream: {}.")
    fixed_inputs: str | None = _fact("choice of fixed inputs", "Other inputs are fixed: {}.")
    #: `Model.digest()`, which also covers what was put around the file, and models with no file.
    model_digest: str | None = _fact("model")
    #: A hash of the traced graphs, for a model with a user's own code.
    trace_sha256: str | None = _fact("model")
    data_sha256: str | None = _fact("data set")
    samples: int | None = _fact("data set", "The data has {} samples.")
    #: A sentence for each way in which recordings were resampled, mixed down or padded.
    conversions: list[str] = _fact("conversion of the data", " ".join, empty=list)
    sample_rate: int | None = _fact("sample rate", "The sample rate is {} Hz.")
    layout: str | None = _fact(
        "layout", lambda v: f"The model has the input axes: {input_axes(v)}."
    )
    #: The label of each output. None where no labels are compared.
    classes: list[str] | None = _fact("order of classes", _classes)
    goal: str | None = _fact("property", "The goal is that {}.")
    #: Where class 1 ends and where it starts, for a single score.
    threshold: list[float] | None = _fact("threshold", _threshold)
    #: By `set_key`: the `identity` of each set, which covers its fields, recordings and code, and
    #: its `sentence`. A folder may gain sets, but one key never stands for two.
    sets: dict[str, dict[str, str]] = _fact(
        "set", lambda sets: " ".join(each["sentence"] for each in sets.values()), empty=dict
    )
    settings: dict[str, Any] = _fact("choice of settings", _method, empty=dict)
    precision: float | None = _fact(
        "precision", "A radius is tight once its two bounds are within the ratio 1 + {:g}."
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

    def sentences(self) -> list[str]:
        """Say in plain words what is claimed."""
        facts = ((fact.metadata["words"], getattr(self, fact.name)) for fact in self._recorded())
        return [text for words, value in facts if value and (text := words(value))]

    def not_covered(self) -> list[str]:
        """Say in plain words what a reader might take the claim to cover, and it does not."""
        lines = ["Nothing is claimed of other samples, or of disturbances outside the stated sets."]
        if self.settings.get("arithmetic", "real") == "real":
            lines.append(
                "The rounding of a floating-point execution is measured at a few points of each "
                "proved set, but is not proved to be harmless."
            )
        if self.front_end:
            lines.append("Another implementation of the front end may give other features.")
        if self.model_sha256:
            lines.append("A converted or quantised copy of the model's file is another model.")
        unknown = (fact for fact in _FACTS if fact.name in self.unrecorded - {"trace_sha256"})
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
            if fact.name == "settings":
                ours, theirs = _changed_settings(ours, theirs)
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
        learnt |= {"sets": self.sets | other.sets, "unrecorded": self.unrecorded & other.unrecorded}
        return replace(self, **learnt)


_FACTS = [each for each in fields(Claim) if each.default is MISSING]


def _changed_settings(*both: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Keep only the settings that differ. One that a claim lacks was at its default."""
    ours, theirs = (recorded_settings(Settings()) | dict(each) for each in both)
    names = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
    return {name: ours.get(name) for name in names}, {name: theirs.get(name) for name in names}


def _shown(value: object) -> str:
    return "none" if value is None or value == [] else str(value)
