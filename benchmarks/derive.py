"""The files that download.py makes from third parties' own. One that exists is left as it is."""

import csv
import io
from collections import Counter, defaultdict
from importlib.util import find_spec
from pathlib import PurePosixPath

import numpy as np
import onnx

import starreach as sr

ANSWERS = {"holds": "unsat", "violated": "sat", "unsat": "unsat", "sat": "sat"}
#: Each of Prover's speech networks: a frame's length, its step, and the recording's rate / 8 kHz.
PROVER = {"fsdd": (256, 200, 1), "gsc": (1024, 1024, 2)}


def write(path, content):
    """The file appears whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    (partial := path.with_name(f"{path.name}.part")).write_bytes(content)
    partial.replace(path)


def _write_table(path, rows):
    if not path.exists():
        csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
        write(path, text.getvalue().encode())


def _table(path):
    return list(csv.reader(path.read_text("utf-8").splitlines()))


def _majority(folder):
    """The entrants' commonest answer, by the paths of network and property in their repository."""
    votes = defaultdict(Counter)
    for path in sorted(folder.glob("*.csv")):
        for _, *files, _, answer, _ in (row for row in _table(path) if len(row) == 6):
            ends = (file.rpartition("/benchmarks/")[2] for file in files)
            key = tuple(str(PurePosixPath("benchmarks", end)) for end in ends)
            votes[key][ANSWERS.get(answer.lower())] += 1
    lead = {key: count["sat"] - count["unsat"] for key, count in votes.items()}
    return {key: "sat" if n > 0 else "unsat" if n < 0 else "unknown" for key, n in lead.items()}


def instances_2021(folder, answers):
    def local(model, query):
        return f"onnx/{PurePosixPath(model).name}", f"vnnlib/{PurePosixPath(query).name}"

    expected = {local(*files): answer for files, answer in _majority(answers).items()}
    rows = [(*local(*files), limit) for *files, limit in _table(folder / "published_instances.csv")]
    rows = [row for row in rows if (folder / row[0]).exists()]
    _write_table(folder / "instances.csv", rows)
    header = "onnx", "vnnlib", "expected"
    _write_table(folder / "expected.csv", [header, *((*r[:2], expected[r[:2]]) for r in rows)])


def instances_2024(folder, answers, listing):
    """Every instance of the competition whose two files are listed."""
    names = {
        row["path"].removesuffix(".gz"): row["name"].removeprefix("vnncomp/")
        for row in listing
        if row["name"].startswith("vnncomp/")
    }
    rows = [
        (names[model].partition("/")[0], names[model], names[query], answer)
        for (model, query), answer in _majority(answers).items()
        if model in names and query in names
    ]
    _write_table(folder / "expected.csv", [("suite", "onnx", "vnnlib", "expected"), *rows])


def _front_end(n):
    """A kernel from a frame to its spectrum's parts, and a matrix from their squares to mels."""
    t, bins = np.arange(n), np.arange(n // 2 + 1)
    emphasis = np.eye(n) - 0.97 * np.eye(n, k=-1)
    hamming = 0.54 - 0.46 * np.cos(2 * np.pi * t / n)
    spectrum = np.fft.rfft(hamming[:, None] * emphasis, axis=0)
    hertz = 700 * (10 ** np.linspace(0, np.log10(1 + 4000 / 700), 12) - 1)
    edges = np.floor((n + 1) * hertz / 8000)
    filters = np.transpose([np.interp(bins, edges[j : j + 3], [0, 1, 0]) for j in range(10)])
    return np.vstack([spectrum.real, spectrum.imag])[:, None], np.vstack([filters, filters]) / n


def _prover_network(weights, length, step, decimation):
    """From a waveform in [−1, 1] to logits. A clip that is not whole steps gets a step of zeros."""
    arrays = dict(zip(("kernel", "mels"), _front_end(length), strict=True))
    arrays |= {name.replace(".", "_"): w for name, w in weights.items() if "linear" in name}
    units, layers = weights["linear2.weight"].shape[1], ""
    for k in range(count := sum("weight_ih" in name for name in weights)):
        # PyTorch orders the gates i, f, g, o, and ONNX i, o, f, g.
        order = np.arange(4 * units).reshape(4, units)[[0, 3, 1, 2]].ravel()
        parts = "weight_ih", "weight_hh", "bias_ih", "bias_hh"
        w, r, *biases = (weights[f"lstm.{part}_l{k}"][order][None] for part in parts)
        arrays |= {f"w{k}": w, f"r{k}": r, f"b{k}": np.hstack(biases)}
        layers += f"""all{k}, last{k} = LSTM<hidden_size = {units}>(x{k}, w{k}, r{k}, b{k})
            x{k + 1} = Squeeze(all{k}, one) """
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["" : 17]>
        prover (float[1, samples] waveform) => (float[1, classes] logits)
        <float scale = {{32768}}, float floor = {{1e-10}}, int64[1] zero = {{0}},
        int64[1] one = {{1}}, int64[1] end = {{{2**62}}}, int64[1] every = {{{decimation}}},
        int64[1] step = {{{step}}}, int64[3] none = {{0, 0, 0}}> {{
            whole = Mul(waveform, scale) kept = Slice(whole, zero, end, one, every)
            size = Shape<start = 1>(kept) rest = Mod(size, step) odd = Min(rest, one)
            extra = Mul(odd, step) pads = Concat<axis = 0>(none, extra) padded = Pad(kept, pads)
            channel = Unsqueeze(padded, one) parts = Conv<strides = [{step}]>(channel, kernel)
            single = Squeeze(parts, zero) spectra = Transpose(single)
            squares = Mul(spectra, spectra) energies = MatMul(squares, mels)
            positive = Add(energies, floor) features = Log(positive)
            dense = Gemm<transB = 1>(features, linear1_weight, linear1_bias)
            active = Relu(dense) x0 = Unsqueeze(active, one) {layers}
            state = Squeeze(last{count - 1}, zero)
            logits = Gemm<transB = 1>(state, linear2_weight, linear2_bias)
        }}""")
    for name, array in arrays.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(array), name))
    return model


def prover_networks(folder):
    for name, settings in PROVER.items():
        if (path := folder / f"{name}_waveform.onnx").exists():
            continue
        if not find_spec("torch"):
            raise sr.InputError(f"{path.name}, since its weights need PyTorch (the train extra)")
        import torch

        stored = torch.load(folder / f"{name}.pt", map_location="cpu", weights_only=True)
        weights = {key: tensor.numpy() for key, tensor in stored.items()}
        write(path, _prover_network(weights, *settings).SerializeToString())


def prover_clips(folder):
    """The authors' protocol: the first 100 correct test clips, after a shuffle with seed 1000."""
    model = sr.load_model(folder / "fsdd_waveform.onnx")
    data = sr.load_dataset(folder.parent / "fsdd", split="test")
    clips = {
        PurePosixPath(name).name: x for name, x in zip(data.names, data.sequences, strict=True)
    }
    np.random.RandomState(1000).shuffle(names := sorted(clips))
    right = [name for name in names if model.replay(clips[name]).argmax() == int(name[0])]
    rows = [(f"../fsdd/recordings/{name}", name[0]) for name in right[:100]]
    _write_table(folder / "fsdd_100.csv", [("path", "label"), *rows])


def float_keyword_spotter(folder):
    """MLPerf's `float32` file keeps five weight tensors in int8. This one has them as floats."""
    import flatbuffers

    from starreach.importers.tflite.file import IDENTIFIER, Subgraph
    from starreach.importers.tflite.runtime import litert

    schema = litert("schema_py_generated")
    content = (folder / "kws_ref_model_float32.tflite").read_bytes()
    model = schema.ModelT.InitFromPackedBuf(content, 0)
    graph, builder = Subgraph(model, 0), flatbuffers.Builder(len(content))
    for k, tensor in enumerate(model.subgraphs[0].tensors):
        if tensor.type == schema.TensorType.INT8:
            model.buffers[tensor.buffer].data = graph.dequantised(k).ravel().view(np.uint8)
            tensor.type, tensor.quantization = schema.TensorType.FLOAT32, None
    builder.Finish(model.Pack(builder), IDENTIFIER)
    write(folder / "kws_float.tflite", bytes(builder.Output()))
