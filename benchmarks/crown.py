"""auto_LiRPA's CROWN on the case studies' networks, for the benchmarks that compare with it.

auto_LiRPA loads neither these ONNX files nor `nn.LSTM`, so the networks are written out here.
"""

import time
import warnings

import common
import numpy as np
import onnx
import torch
from auto_LiRPA import BoundedModule, BoundedTensor, PerturbationLpNorm
from torch import nn


def linear(weight, bias):
    layer = nn.Linear(weight.shape[1], weight.shape[0])
    layer.weight.data, layer.bias.data = torch.tensor(weight), torch.tensor(bias)
    return layer


def read_weights(path):
    """For each operator, the stored inputs of each of its nodes in turn."""
    graph = onnx.load(path).graph
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    weights = {name: [] for name in ("Sub", "Div", "Conv", "LSTM", "Gemm")}
    for node in graph.node:
        if node.op_type in weights:
            weights[node.op_type].append([stored[name] for name in node.input if name in stored])
    return weights


class Network(nn.Module):
    """Causal convolutions with ReLU, an LSTM and a dense layer, on [batch, time, feature]."""

    def __init__(self, weights):
        super().__init__()
        self.convolutions = nn.ModuleList()
        for weight, bias in weights["Conv"]:
            layer = nn.Conv1d(weight.shape[1], len(weight), weight.shape[2], 1, weight.shape[2] - 1)
            layer.weight.data, layer.bias.data = torch.tensor(weight), torch.tensor(bias)
            self.convolutions.append(layer)
        [([weight], [recurrent], [bias])] = weights["LSTM"]
        bias, recurrent_bias = np.split(bias, 2)
        self.units = recurrent.shape[1]
        self.first = linear(weight, bias + recurrent_bias)
        self.later = linear(np.hstack([weight, recurrent]), bias + recurrent_bias)
        self.logits = linear(*weights["Gemm"][0])

    def forward(self, x):
        steps, n = int(x.shape[1]), self.units
        if self.convolutions:
            x = x.transpose(1, 2)
            for convolution in self.convolutions:
                x = convolution(x)[:, :, :steps].relu()
            x = x.transpose(1, 2)
        h = c = None
        for t in range(steps):
            z = self.first(x[:, t]) if h is None else self.later(torch.cat([x[:, t], h], 1))
            # One node for three gates: the same bounds, in a quarter less time.
            gates = z[:, : 3 * n].sigmoid()
            i, o, f = (gates[:, k * n : (k + 1) * n] for k in range(3))
            new = i * z[:, 3 * n :].tanh()
            c = new if c is None else f * c + new
            h = o * c.tanh()
        return self.logits(h)


class EncoderLayer(nn.Module):
    """A post-norm `nn.TransformerEncoderLayer` with four heads, on [batch, time, feature]."""

    def __init__(self, stored, matrices):
        super().__init__()
        parts = np.split(next(matrices), 3), np.split(stored("self_attn.in_proj_bias"), 3)
        self.projections = nn.ModuleList(map(linear, *parts))
        self.out = linear(stored("self_attn.out_proj.weight"), stored("self_attn.out_proj.bias"))
        self.up, self.down = (linear(next(matrices), stored(f"linear{k}.bias")) for k in (1, 2))
        self.norms = nn.ModuleList(nn.LayerNorm(self.out.out_features) for _ in range(2))
        for k, norm in enumerate(self.norms, 1):
            norm.weight.data = torch.tensor(stored(f"norm{k}.weight"))
            norm.bias.data = torch.tensor(stored(f"norm{k}.bias"))

    def forward(self, x):
        steps, width = int(x.shape[1]), int(x.shape[2])
        q, k, v = (f(x).reshape(-1, steps, 4, width // 4).transpose(1, 2) for f in self.projections)
        heads = (q @ k.transpose(2, 3) * (width // 4) ** -0.5).softmax(-1) @ v
        x = self.norms[0](x + self.out(heads.transpose(1, 2).reshape(-1, steps, width)))
        return self.norms[1](x + self.down(self.up(x).relu()))


class Transformer(nn.Module):
    """An embedding with learned positions, two encoder layers, a mean and a dense layer."""

    def __init__(self, path):
        super().__init__()
        tensors = onnx.load(path).graph.initializer
        stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in tensors}
        matrices = (stored[name].T for name in sorted(stored) if "MatMul" in name)
        self.embed = linear(next(matrices), stored["embed.bias"])
        self.position = nn.Parameter(torch.tensor(stored["position"]))
        self.layers = nn.Sequential(
            *(
                EncoderLayer(lambda name, k=k: stored[f"encoder.layers.{k}.{name}"], matrices)
                for k in range(2)
            )
        )
        self.logits = linear(stored["head.weight"], stored["head.bias"])

    def forward(self, x):
        return self.logits(self.layers(self.embed(x) + self.position).mean(1))


class Normalised(nn.Module):
    """A ball must meet a linear layer first, or the peer takes it for a point."""

    def __init__(self, network, centre, scale):
        super().__init__()
        self.network = network
        ones = np.ones(network.first.in_features, np.float32)
        scale, centre = (ones * np.float32(each).ravel() for each in (scale, centre))
        self.scaling = linear(np.diag(1 / scale), -centre / scale)

    def forward(self, x):
        return self.network(self.scaling(x))


def bound(path, queries, radius=None):
    """Each query's margin and time, the time with graph building, and the peak memory.

    A query is the two corners of a box, a label, and the logits at the lower corner. With a
    `radius`, the set is the 2-ball around that corner.
    """
    warnings.simplefilter("ignore")  # Importing the peer resets the filters.
    torch.set_num_threads(1)
    weights = read_weights(path)
    network = (Network(weights) if weights["LSTM"] else Transformer(path)).eval()
    if not weights["LSTM"]:  # Its Div nodes are about shapes.
        weights["Div"] = []
    # The normalisation maps boxes to boxes, so CROWN is spared it.
    [centre], [scale] = (weights["Sub"] or [[0]])[0], (weights["Div"] or [[1]])[0]
    if radius is not None:
        network, centre, scale = Normalised(network, centre, scale), 0, 1
    margins, seconds, begun = np.empty(len(queries)), np.empty(len(queries)), time.perf_counter()
    lengths = np.array([len(query[0]) for query in queries])
    for length in np.unique(lengths):
        batch = np.flatnonzero(lengths == length)
        *corners, labels, logits = map(np.array, zip(*(queries[i] for i in batch), strict=True))
        lower, upper = (torch.tensor((x - centre) / scale, dtype=torch.float32) for x in corners)
        if not np.allclose(network(lower).detach(), logits, atol=1e-3):
            raise ValueError(f"{path} is not the network that is written out here")
        bounded = BoundedModule(network, lower, bound_opts={"compare_crown_with_ibp": True})
        sides = {"x_L": lower, "x_U": upper} if radius is None else {"norm": 2, "eps": radius}
        box = BoundedTensor((lower + upper) / 2, PerturbationLpNorm(**sides))
        eye = np.eye(logits.shape[1], dtype=np.float32)
        rivals = torch.tensor(np.array([eye[y] - np.delete(eye, y, 0) for y in labels]))
        start = time.perf_counter()
        with torch.no_grad():
            bounds, _ = bounded.compute_bounds((box,), C=rivals, method="CROWN", bound_upper=False)
        seconds[batch] = (time.perf_counter() - start) / len(batch)
        margins[batch] = bounds.min(1).values.numpy()
    return margins, seconds, time.perf_counter() - begun, common.peak_megabytes()
