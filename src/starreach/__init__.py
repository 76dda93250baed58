"""Sound robustness proofs for sequence and audio classifiers.

The names here are the whole public surface (docs/api.md). Each is imported when first used.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Unpack

from starreach.base.keywords import lists_options as _lists_options
from starreach.engines.keywords import TuningKeywords as _Tuning
from starreach.engines.settings import Settings as _Settings

__version__ = "0.2.0"

_EXPORTS = {
    "base.errors": "InputError UnsupportedError",
    "datasets": "Dataset case_studies load_dataset speech",
    "importers": "load_model",
    "layers.activations": "Activation",
    "layers.attention": "ClassToken Positions Residual SelfAttention",
    "layers.convolution": "AveragePool1D Conv1D Flatten GlobalAveragePool GlobalMaxPool MaxPool1D",
    "layers.dense": "Dense",
    "layers.mfcc": "MFCC",
    "layers.model": "Model Sequential",
    "layers.norms": "BatchNorm LayerNorm RMSNorm",
    "layers.recurrent": "GRU LSTM RNN Bidirectional",
    "layers.stream": "Stream",
    "sets.star": "Star StarUnion",
    "specs.perturbations": (
        "MFAI MFSI SFAI SFSI Bias Decibel Description Directions Drift Drop Echo Equaliser Gain "
        "Hum Linf Mix Perturbation Sample Scale Shift UserBox UserStar"
    ),
    "specs.parameters": "Parameter",
    "specs.signal": "Signal",
    "specs.property": "Property",
    "studies.drawings.outputs": (
        "plot_output_ranges plot_radius_map plot_reach_set plot_reach_tube radius_map"
    ),
    "studies.drawings.parts": "plot_parts",
    "studies.reports.report": "Radii Report load_report",
    "studies.run": "radius verify",
    "studies.questions.vnnlib": "VnnlibResult verify_vnnlib",
}

if TYPE_CHECKING:
    from starreach.base.errors import InputError as InputError
    from starreach.base.errors import UnsupportedError as UnsupportedError
    from starreach.datasets import Dataset as Dataset
    from starreach.datasets import case_studies as case_studies
    from starreach.datasets import load_dataset as load_dataset
    from starreach.datasets import speech as speech
    from starreach.importers import load_model as load_model
    from starreach.layers.activations import Activation as Activation
    from starreach.layers.attention import ClassToken as ClassToken
    from starreach.layers.attention import Positions as Positions
    from starreach.layers.attention import Residual as Residual
    from starreach.layers.attention import SelfAttention as SelfAttention
    from starreach.layers.convolution import AveragePool1D as AveragePool1D
    from starreach.layers.convolution import Conv1D as Conv1D
    from starreach.layers.convolution import Flatten as Flatten
    from starreach.layers.convolution import GlobalAveragePool as GlobalAveragePool
    from starreach.layers.convolution import GlobalMaxPool as GlobalMaxPool
    from starreach.layers.convolution import MaxPool1D as MaxPool1D
    from starreach.layers.dense import Dense as Dense
    from starreach.layers.mfcc import MFCC as MFCC
    from starreach.layers.model import Model as Model
    from starreach.layers.model import Sequential as Sequential
    from starreach.layers.norms import BatchNorm as BatchNorm
    from starreach.layers.norms import LayerNorm as LayerNorm
    from starreach.layers.norms import RMSNorm as RMSNorm
    from starreach.layers.recurrent import GRU as GRU
    from starreach.layers.recurrent import LSTM as LSTM
    from starreach.layers.recurrent import RNN as RNN
    from starreach.layers.recurrent import Bidirectional as Bidirectional
    from starreach.layers.stream import Stream as Stream
    from starreach.sets.star import Star as Star
    from starreach.sets.star import StarUnion as StarUnion
    from starreach.specs.parameters import Parameter as Parameter
    from starreach.specs.perturbations import MFAI as MFAI
    from starreach.specs.perturbations import MFSI as MFSI
    from starreach.specs.perturbations import SFAI as SFAI
    from starreach.specs.perturbations import SFSI as SFSI
    from starreach.specs.perturbations import Bias as Bias
    from starreach.specs.perturbations import Decibel as Decibel
    from starreach.specs.perturbations import Description as Description
    from starreach.specs.perturbations import Directions as Directions
    from starreach.specs.perturbations import Drift as Drift
    from starreach.specs.perturbations import Drop as Drop
    from starreach.specs.perturbations import Echo as Echo
    from starreach.specs.perturbations import Equaliser as Equaliser
    from starreach.specs.perturbations import Gain as Gain
    from starreach.specs.perturbations import Hum as Hum
    from starreach.specs.perturbations import Linf as Linf
    from starreach.specs.perturbations import Mix as Mix
    from starreach.specs.perturbations import Perturbation as Perturbation
    from starreach.specs.perturbations import Sample as Sample
    from starreach.specs.perturbations import Scale as Scale
    from starreach.specs.perturbations import Shift as Shift
    from starreach.specs.perturbations import UserBox as UserBox
    from starreach.specs.perturbations import UserStar as UserStar
    from starreach.specs.property import Property as Property
    from starreach.specs.signal import Signal as Signal
    from starreach.studies.drawings.outputs import plot_output_ranges as plot_output_ranges
    from starreach.studies.drawings.outputs import plot_radius_map as plot_radius_map
    from starreach.studies.drawings.outputs import plot_reach_set as plot_reach_set
    from starreach.studies.drawings.outputs import plot_reach_tube as plot_reach_tube
    from starreach.studies.drawings.outputs import radius_map as radius_map
    from starreach.studies.drawings.parts import plot_parts as plot_parts
    from starreach.studies.questions.vnnlib import VnnlibResult as VnnlibResult
    from starreach.studies.questions.vnnlib import verify_vnnlib as verify_vnnlib
    from starreach.studies.reports.report import Radii as Radii
    from starreach.studies.reports.report import Report as Report
    from starreach.studies.reports.report import load_report as load_report
    from starreach.studies.run import radius as radius
    from starreach.studies.run import verify as verify
else:
    # Out of a type checker's sight, so that it still reports a misspelt name.
    _MODULES = {name: module for module, names in _EXPORTS.items() for name in names.split()}
    __all__ = sorted([*_MODULES, "reach"])

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module 'starreach' has no attribute {name!r}")
        return getattr(__import__(f"starreach.{_MODULES[name]}", fromlist=[name]), name)

    def __dir__():
        return [*__all__, "__version__"]


@_lists_options([_Tuning], [_Settings])
def reach(
    model: Any, star: Star, method: str = "star", **options: Unpack[_Tuning]
) -> Star | StarUnion:
    """A set that contains `model(x)` for every x in `star`, in the output's shape.

    `model` is a `Model` or the path of an ONNX file.

    >>> import starreach as sr
    >>> low, high = sr.reach(sr.Dense([[1.0, -1.0]]), sr.Star.from_bounds([0, 0], [1, 2])).bounds()
    >>> low.round(9).tolist(), high.round(9).tolist()
    ([-2.0], [1.0])
    """
    from starreach.importers import load_model

    return load_model(model).reach(star, method, **options)
