"""The one architecture of both papers, on points and on intervals."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import conv1d, linear, pad


class Classifier(nn.Module):
    """Standardisation, causal convolutions with ReLUs, an LSTM, a dense layer on its last state.

    `convolutions` holds (filters, kernel size) pairs; a kernel of 1 is a dense layer on each step.
    Inputs are [batch, time, feature], padded at the end past `lengths`.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(
        self, features: int, convolutions: Sequence[tuple[int, int]], units: int, classes: int
    ) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("deviation", torch.ones(features))
        self.convolutions = []
        for filters, kernel in convolutions:
            self.convolutions.append(nn.Conv1d(features, filters, kernel))
            features = filters
        self._registered = nn.ModuleList(self.convolutions)
        self.lstm = nn.LSTM(features, units, batch_first=True)
        self.head = nn.Linear(units, classes)

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        x = ((x - self.mean) / self.deviation).mT
        for convolution in self.convolutions:
            x = convolution(_causal(x, convolution)).relu()
        states, _ = self.lstm(x.mT)
        logits: Tensor = self.head(states[torch.arange(len(x)), lengths - 1])
        return logits

    def margins(self, lower: Tensor, upper: Tensor, lengths: Tensor, labels: Tensor) -> Tensor:
        """[batch, class]: interval lower bounds on the label's logit minus each class's.

        They steer training and are not a proof, since float32 rounding is ignored.
        """
        x = ((torch.stack([lower, upper]) - self.mean) / self.deviation).mT
        for layer in self.convolutions:
            centre, radius = _causal(_centre_radius(x), layer)
            x = _ends(layer(centre), conv1d(radius, layer.weight.abs())).relu()
        states = self._lstm_bounds(x.mT)[:, torch.arange(len(lengths)), lengths - 1]
        centre, radius = _centre_radius(states)
        # Bounding each difference as one linear map is tighter than subtracting two bounds.
        logits, weight = self.head(centre), self.head.weight
        spread = ((weight[labels, None] - weight).abs() @ radius[..., None])[..., 0]
        margins: Tensor = logits.gather(1, labels[:, None]) - logits - spread
        return margins

    def _lstm_bounds(self, x: Tensor) -> Tensor:
        """The hidden states' bounds. Axis 0 of every value holds the lower end, then the upper."""
        w, r, bias_w, bias_r = self.lstm.parameters()
        centre, radius = _centre_radius(x)
        inputs = _ends(linear(centre, w, bias_w + bias_r), linear(radius, w.abs()))
        positive, negative = r.clamp(min=0).T, r.clamp(max=0).T
        h = c = x.new_zeros(2, x.shape[1], self.lstm.hidden_size)
        states = []
        for step in inputs.unbind(2):
            i, f, g, o = (step + h @ positive + h.flip(0) @ negative).chunk(4, -1)
            c = _gated(f, c) + _gated(i, g.tanh())
            h = _gated(o, c.tanh())
            states.append(h)
        return torch.stack(states, 2)


def _causal(x: Tensor, convolution: nn.Conv1d) -> Tensor:
    return pad(x, (convolution.kernel_size[0] - 1, 0))


def _centre_radius(ends: Tensor) -> Tensor:
    lower, upper = ends
    return torch.stack([upper + lower, upper - lower]) / 2


def _ends(centre: Tensor, radius: Tensor) -> Tensor:
    return torch.stack([centre - radius, centre + radius])


def _gated(gate: Tensor, y: Tensor) -> Tensor:
    """σ(gate)·y. A negative end of y is most extreme with the opposite end of the gate."""
    return torch.where(y >= 0, gate, gate.flip(0)).sigmoid() * y
