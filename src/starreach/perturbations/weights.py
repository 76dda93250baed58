"""`WeightNoise`, the one kind that disturbs the model and not the sample.

It leaves the set of inputs as it is. `studies.weight_noise` decides its queries, and every other
user of perturbations must refuse one for which `weight_noise` is not empty.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from starreach.base.errors import InputError
from starreach.perturbations.base import Chain, Perturbation, Sample
from starreach.perturbations.description import Description, Flag
from starreach.perturbations.signal import Signal

_TENSORS = Flag(
    "tensors",
    {"nargs": "+", "action": "extend", "metavar": "NAME", "help": "the tensors that move"},
)


@dataclass(frozen=True)
class WeightNoise(Perturbation):
    """Each trained weight moves by up to ε times the largest magnitude in its tensor.

    So ε = 1/254 covers rounding each tensor to int8. One set of weights serves every time step.

    Args:
        eps: The share of that magnitude.
        tensors: The names of the tensors that move. By default all trained ones do.

    Example:
        >>> import starreach as sr
        >>> model, data = sr.Dense([[1.0], [0.5]]), sr.Dataset([[1.0]], [0])
        >>> [row.verdict for row in sr.verify(model, data, map(WeightNoise, [0.2, 0.3])).rows]
        ['verified', 'falsified']
    """

    name = "weights"
    description = Description(
        definition="each trained weight moves by up to ε times its tensor's largest magnitude",
        axis="ε (share of a tensor's largest weight)",
        guess=0.001,
        highest=1e6,
        flags=(_TENSORS,),
    )
    eps: float
    tensors: Sequence[str] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if (given := self.tensors) is None:
            return
        names = list(given) if isinstance(given, list | tuple | set) else [given]
        if not names or not all(isinstance(name, str) for name in names):
            raise InputError(f"tensors must be one or more names, not {given!r}")
        object.__setattr__(self, "tensors", tuple(sorted(set(names))))

    @cached_property
    def _worded(self) -> dict[str, str]:
        return {"tensors": f"tensors={','.join(self.tensors)}" if self.tensors else ""}

    def _details(self) -> str:
        return f"in {', '.join(self.tensors)} only" if self.tensors else ""

    def overlap(self, rate: int | None) -> tuple[int, int]:
        return 0, 0

    def disturb(self, signal: Signal, sample: Sample) -> Signal:
        return signal


def weight_noise(perturbation: Perturbation) -> list[WeightNoise]:
    """List the parts of a perturbation that move weights."""
    parts = perturbation.parts if isinstance(perturbation, Chain) else [perturbation]
    return [part for part in parts if isinstance(part, WeightNoise)]
