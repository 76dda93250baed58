"""How a sample may be disturbed. A sample is an array [time, feature], or [samples] for audio."""

from starreach.perturbations.audio import Echo, Equaliser, Gain, Hum, Mix
from starreach.perturbations.base import Chain, Perturbation, Sample, described
from starreach.perturbations.boxes import MFAI, MFSI, SFAI, SFSI, Decibel, Linf, UserBox
from starreach.perturbations.description import Description
from starreach.perturbations.directions import Directions, UserStar
from starreach.perturbations.norms import L1, L2, SNR
from starreach.perturbations.series import Bias, Drift, Drop, Scale, Shift

__all__ = [
    "KINDS",
    "L1",
    "L2",
    "MFAI",
    "MFSI",
    "SFAI",
    "SFSI",
    "SNR",
    "Bias",
    "Chain",
    "Decibel",
    "Description",
    "Directions",
    "Drift",
    "Drop",
    "Echo",
    "Equaliser",
    "Gain",
    "Hum",
    "Linf",
    "Mix",
    "Perturbation",
    "Sample",
    "Scale",
    "Shift",
    "UserBox",
    "UserStar",
    "described",
]


#: The kinds that the command line offers, in the order that tables list them.
KINDS: dict[str, type[Perturbation]] = {
    kind.name: kind
    for kind in (
        *(SFSI, SFAI, MFSI, MFAI, Linf, Decibel, UserBox),
        *(L2, L1, SNR),
        *(Gain, Mix, Hum, Equaliser, Echo),
        *(Bias, Scale, Drift, Shift, Drop, Directions, UserStar),
    )
}
