"""The kinds that bound the noise of the whole sample by one norm."""

from dataclasses import dataclass
from typing import ClassVar

from starreach.base.arrays import Floats
from starreach.base.errors import InputError
from starreach.base.rounding import up
from starreach.perturbations.base import Perturbation, Sample
from starreach.perturbations.description import Description, amplitude
from starreach.perturbations.signal import Signal
from starreach.relaxations.norms import Norm, length


@dataclass(frozen=True)
class _Normed(Perturbation):
    order: ClassVar[int] = 2
    eps: float

    def radius(self, x: Floats) -> float:
        """The norm of the noise on the sample x, rounded up."""
        return self.eps

    def disturb(self, signal: Signal, sample: Sample) -> Signal:
        return signal.within(Norm(self.order, self.radius(sample.x)), name=f"{self.name} noise")


@dataclass(frozen=True)
class L2(_Normed):
    """x + δ, with ‖δ‖₂ ≤ ε over the whole sample.

    >>> L2(0.25).box([0.5, 1.0]).upper.round(9).tolist()
    [0.75, 1.25]
    """

    name = "l2"
    description = Description(
        title="L2",
        definition="any noise with a 2-norm of up to ε is added",
        axis="ε (2-norm)",
        guess=0.1,
    )


@dataclass(frozen=True)
class L1(_Normed):
    """x + δ, with ‖δ‖₁ ≤ ε over the whole sample.

    >>> L1(0.25).box([0.5, 1.0]).lower.round(9).tolist()
    [0.25, 0.75]
    """

    name = "l1"
    description = Description(
        title="L1",
        definition="any noise with a 1-norm of up to ε is added",
        axis="ε (1-norm)",
        guess=0.3,
    )
    order = 1


@dataclass(frozen=True)
class SNR(_Normed):
    """x + δ, with ‖δ‖₂ ≤ ‖x‖₂·10^(ε/20): any noise at all, down to a signal-to-noise ratio of −ε.

    >>> SNR(-20).box([3.0, 4.0]).upper.round(9).tolist()
    [3.5, 4.5]
    """

    name = "snr"
    description = Description(
        title="SNR",
        definition="noise of any shape is added at up to ε",
        axis="ε (dB from the clip's level)",
        unit="dB",
        level=True,
        snr=True,
        highest=0.0,
        guess=-60.0,
    )

    def _check_eps(self) -> None:
        if self.eps > 0:
            raise InputError(
                f"eps of snr is {self.eps:g}, louder than the sample; eps is the noise's level, so "
                f"an SNR of {self.eps:g} dB is {-self.eps:g}"
            )

    def radius(self, x: Floats) -> float:
        return float(up(length(x.ravel(), 2) * amplitude(self.eps)[1])) if x.any() else 0.0
