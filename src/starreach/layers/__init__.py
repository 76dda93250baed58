"""Layers and models: each writes its maths as primitives, and can be called or given a star."""

from starreach.layers.activations import Activation
from starreach.layers.convolution import (
    AveragePool1D,
    Conv1D,
    Flatten,
    GlobalAveragePool,
    GlobalMaxPool,
    MaxPool1D,
)
from starreach.layers.dense import Dense
from starreach.layers.mfcc import MFCC
from starreach.layers.model import Model, Sequential
from starreach.layers.norms import BatchNorm, LayerNorm
from starreach.layers.recurrent import GRU, LSTM, RNN, Bidirectional

__all__ = [
    "GRU",
    "LSTM",
    "MFCC",
    "RNN",
    "Activation",
    "AveragePool1D",
    "BatchNorm",
    "Bidirectional",
    "Conv1D",
    "Dense",
    "Flatten",
    "GlobalAveragePool",
    "GlobalMaxPool",
    "LayerNorm",
    "MaxPool1D",
    "Model",
    "Sequential",
]
