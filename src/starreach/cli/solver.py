"""`starreach-solver`: the command line that the VNN-LIB 2.0 standard lays down for solvers."""

import argparse
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from starreach import __version__
from starreach.base.arrays import Array
from starreach.base.files import check_replaceable, write_atomically
from starreach.base.reading import damaged
from starreach.base.text import warn
from starreach.cli import Parser, reporting
from starreach.cli.arguments import named_values
from starreach.cli.vnnlib import add_query_flags

#: Seconds. The search deals its time out among its stages, so it needs some limit.
TIMEOUT = 3600


def _opsets() -> Iterable[int]:
    """Return the oldest opset that is read, and the newest that onnxruntime itself loads.

    `load_model` takes a newer file only if none of its operators has changed since, so it is not
    asked.
    """
    import onnx
    import onnxruntime

    from starreach.importers.onnx.file import OLDEST_OPSET

    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 1]> f (float[1] x) => (float[1] y) {y = Relu(x)}'
    )
    for newest in range(onnx.defs.onnx_opset_version(), OLDEST_OPSET, -1):
        model.opset_import[0].version = newest
        with suppress(Exception):  # onnxruntime's errors have no common class
            onnxruntime.InferenceSession(model.SerializeToString())
            break
    return OLDEST_OPSET, newest


def _operators() -> Iterable[str]:
    import onnx

    from starreach.importers.onnx.operators import OPERATORS

    return sorted(filter(onnx.defs.has, OPERATORS))


CAPABILITIES: dict[str, Callable[[], Iterable[object]]] = {
    "--onnx-opset-versions": _opsets,
    "--onnx-element-types": lambda: ["float64", "float32", "real"],
    "--onnx-operators": _operators,
    "--vnnlib-versions": lambda: ["2.0", "2.0"],
    "--hidden-node-theories": lambda: ["NH", "H"],
    "--multiple-input-output-theories": lambda: ["SIO", "MIO"],
    "--multiple-network-theories": lambda: ["SNET", "MENET", "MINET", "MNET"],
    "--multiple-node-comparison-theories": lambda: ["SNC", "MNC"],
    "--arithmetic-complexity-theories": lambda: ["BND", "OUTC", "LIN", "POLY"],
    "--optimised-disjunctive-reasoning": lambda: ["false"],
    "--serialise-assignments": lambda: ["true"],
}


def _supports(arguments: argparse.Namespace) -> int:
    print(*arguments.capability(), sep="\n")
    return 0


def _serialise(assignment: Mapping[str, Array], folder: Path, inputs: Sequence[object]) -> None:
    """Write each tensor to NAME.pb, where only a tensor of the same name may be replaced."""
    import onnx

    def check(name: str) -> Path:
        def is_own(file: Path) -> bool:
            with damaged("a tensor"):
                return onnx.load_tensor(file).name == name

        # The grammar lets a name hold only letters, digits and underscores.
        check_replaceable(path := folder / f"{name}.pb", f"a tensor called {name}", is_own, inputs)
        return path

    for name in assignment:
        check(name)
    for name, values in assignment.items():
        # Checked again, since a disk may take two names that differ only in case for one.
        write_atomically(
            check(name), onnx.numpy_helper.from_array(values, name).SerializeToString()
        )


def _verify(arguments: argparse.Namespace) -> int:
    from starreach.studies.vnnlib import verify_vnnlib

    networks = named_values("network", vars(arguments))
    if folder := arguments.serialise_assignments:
        folder.mkdir(parents=True, exist_ok=True)  # A bad path shows before the search.
    limits = {"timeout": arguments.timeout, "jobs": arguments.jobs}
    result = verify_vnnlib(None, arguments.query, networks=networks, **limits)
    if folder:
        _serialise(result.assignment, folder, [arguments.query, *networks.values()])
        result = replace(result, x=None, assignment={})
    print("timed-out" if result.answer == "timeout" else result, flush=True)
    if result.note:
        warn(result.note)
    return 0


def _parse(words: Sequence[str]) -> argparse.Namespace:
    parser = Parser(prog="starreach-solver", description="starreach as a VNN-LIB 2.0 solver.")
    parser.add_argument("--name", action="version", version="starreach", help="show the name")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    verify = commands.add_parser("verify", help="decide whether a query is satisfiable")
    verify.set_defaults(run=_verify)
    add = verify.add_argument
    add("query", type=Path, metavar="QUERY", help="a .vnnlib or .vnnlib.gz file")
    add_query_flags(
        verify, TIMEOUT, "the ONNX file of each network that is not declared equal-to another"
    )
    add("--serialise-assignments", type=Path, metavar="FOLDER", help="write NAME.pb files there")

    supports = commands.add_parser("supports", help="list what can be verified")
    supports.set_defaults(run=_supports)
    one = supports.add_mutually_exclusive_group(required=True)
    for flag, answer in CAPABILITIES.items():
        one.add_argument(flag, action="store_const", const=answer, dest="capability")
    return parser.parse_args(words)


def main(argv: Sequence[str] | None = None) -> int:
    return reporting(_parse, sys.argv[1:] if argv is None else argv)
