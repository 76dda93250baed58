"""`starreach plot`: what a model can output around one sample, as a picture."""

import argparse
from pathlib import Path

import starreach
from starreach.base.errors import InputError
from starreach.base.files import write_atomically
from starreach.cli import arguments as shared
from starreach.cli.perturb import add_perturbations, read_perturbations
from starreach.cli.terminal import say

_PLOTS = {
    "parts": "plot_parts",
    "ranges": "plot_output_ranges",
    "set": "plot_reach_set",
    "tube": "plot_reach_tube",
    "map": "plot_radius_map",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("plot", choices=_PLOTS)
    parser.add_argument(
        "--out", dest="file", type=Path, required=True, help="a .png, .pdf or .svg file"
    )
    parser.add_argument("--sample", type=int, default=0, metavar="N", help="(default: 0)")
    parser.add_argument(
        "--outputs", type=int, nargs="+", metavar="K", help="two for a set, one for a tube"
    )
    add_perturbations(parser, required=False)
    shared.add_settings(parser, method="star")
    shared.add_inputs(parser)


def run(arguments: argparse.Namespace) -> int:
    from starreach.reports.figures import check_plot_file, rendered

    plot, outputs = arguments.plot, arguments.outputs
    check_plot_file(arguments.file, [arguments.model, arguments.data])
    asked = read_perturbations(arguments) if "perturb" in arguments else []
    if len(asked) != (plot != "map"):
        wanted = "no --perturb" if plot == "map" else "one --perturb and one --eps"
        raise InputError(f"starreach plot {plot} takes {wanted}")
    if outputs and len(outputs) != {"set": 2, "tube": 1}.get(plot):
        raise InputError("--outputs takes two outputs for a set, and one for a tube")
    model, data = shared.inputs(arguments)
    options = shared.options(arguments) | {"sample": arguments.sample}
    if plot == "map":  # A search for each value takes a while.
        options["progress"] = True
    if outputs:
        options |= {"outputs": tuple(outputs)} if plot == "set" else {"output": outputs[0]}
    figure = getattr(starreach, _PLOTS[plot])(model, data, *asked, **options)
    write_atomically(arguments.file, rendered(figure, arguments.file.suffix))
    say(f"wrote {arguments.file}")
    return 0
