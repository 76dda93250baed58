"""A quick slice of the campaign of files, and faults that it must find.

Each mutant puts back a fault that a version of starreach had, or spoils a set or a stream. The
generator is narrowed to the fault's neighbourhood, only so that the test is quick.
"""

from dataclasses import replace

import numpy as np
import pytest

import starreach as sr
from starreach.claims import specification
from starreach.importers.onnx import functions, walker
from starreach.importers.onnx.registry import OPERATORS
from starreach.ir import tensor
from starreach.ir.nodes import Graph
from starreach.layers.activations import elu
from starreach.properties import decisions
from starreach.properties.output_kind import OutputKind
from starreach.studies import cross_check
from tests.campaign import disturbances
from tests.campaign.files import blocks, goals, models, trial
from tests.campaign.files.runner import run

MOST_FILES = 300


def test_no_verdict_is_false():
    tally = run(0, range(120))
    assert tally.findings == []
    # A verifier that refused or gave up everywhere would be sound too.
    assert len(tally.refusals) < 0.2 * 2 * tally.files
    for question, proof in (("verify", "verified"), ("vnnlib", "unsat")):
        easy = sum(n for key, n in tally.answers.items() if key[:2] == (question, False))
        assert tally.answers[question, False, proof] > 0.6 * easy > 5


def test_no_verdict_on_a_float_tflite_file_is_false():
    from tests.campaign.files.tflite import random_tflite

    tally = run(0, range(24), only=["verify"], draw=random_tflite)
    assert tally.findings == tally.refusals == []
    assert tally.answers["verify", False, "verified"] > 2


def keep(patch, module, name, *keys):
    patch.setattr(module, name, {key: getattr(module, name)[key] for key in keys})


def logit_read_as_probability(patch, fault):
    keep(patch, models, "HEADS", "logit")
    for module in (specification, decisions):
        fault.setattr(module, "output_kind", lambda *_: OutputKind(0.0, 1.0, True))


def softmax_over_time(patch, fault):
    keep(patch, models, "HEADS", "softmax")
    patch.setattr(models, "SEQUENCES", 1)
    fault.setattr(Graph, "keeps_order", lambda *_: True)


def function_default_attribute(patch, fault):
    keep(patch, blocks, "BLOCKS", blocks.activation)
    patch.setattr(blocks, "FUNCTIONS", 1)
    instance = functions._instance

    def forgetful(function, call):
        function.ClearField("attribute_proto")
        return instance(function, call)

    fault.setattr(functions, "_instance", forgetful)


def loop_without_condition_input(patch, fault):
    keep(patch, blocks, "BLOCKS", blocks.loop)
    run_body = walker.Call.run

    def heedless(call, *arguments):
        results = run_body(call, *arguments)
        counted = call.node.op == "Loop" and not call.node.inputs[1]
        return [np.array(True), *results[1:]] if counted else results

    fault.setattr(walker.Call, "run", heedless)


def celu_negative_alpha(patch, fault):
    keep(patch, blocks, "BLOCKS", blocks.activation)
    keep(patch, blocks, "ACTIVATIONS", "Celu")

    def as_elu(call, x):
        return call.get("alpha", 1.0) * elu(x / call.get("alpha", 1.0))

    entry = OPERATORS["Celu"]
    fault.setitem(OPERATORS, "Celu", replace(entry, handler=as_elu))
    fault.setattr(walker, "confirm", lambda *_: None)


def dilated_max_pool(patch, fault):
    keep(patch, blocks, "BLOCKS", blocks.window)
    keep(patch, blocks, "WINDOWS", "MaxPool")
    fault.setattr(walker, "confirm", lambda *_: None)


def folded_constants(patch, fault):
    patch.setattr(trial, "ROUNDING", 1)
    keep(patch, models, "ROUNDINGS", "folded")
    fault.setattr(walker.Walker, "fold", lambda _, call, values: call.reference(*values))


def float32_long_sum(patch, fault):
    patch.setattr(trial, "ROUNDING", 1)
    keep(patch, models, "ROUNDINGS", "lanes")
    fault.setattr(tensor, "SHORT_SUM", np.inf)


def gain_too_small(patch, fault):
    patch.setattr(models, "AUDIO", 1)
    keep(patch, disturbances, "AUDIO", disturbances.gain)
    fault.setattr(sr, "Gain", lambda eps, make=sr.Gain: make(0.8 * eps))


def stream_without_state(patch, fault):
    patch.setattr(models, "STREAMS", 1)
    build = sr.Stream.build

    def forgetful(stream, x):
        with fault.context() as inner:
            inner.setattr(sr.Stream, "_initial_states", lambda *_: {})
            return build(stream, x)

    fault.setattr(sr.Stream, "build", forgetful)
    fault.setattr(sr.Model, "_check", lambda *_: None)


def assert_found(patch, mutant, first):
    """Some file must get a false verdict, and must get it because of the fault."""
    patch.setattr(cross_check.CrossCheck, "confirm", lambda _, proof: proof)
    patch.setattr(cross_check, "CLEARANCE", 0)
    patch.setattr(disturbances, "CHAINS", 0)
    patch.setattr(models, "REMOTES", 1)
    patch.setattr(models, "AUDIO", 0)
    patch.setattr(trial, "ROUNDING", 0)
    keep(patch, disturbances, "SERIES", disturbances.linf)
    keep(patch, trial, "METHODS", "star")
    keep(patch, trial, "GOALS", goals.same_class)
    with patch.context() as fault:
        mutant(patch, fault)
        found = next((k for k in range(first, first + MOST_FILES) if run(1, [k]).false), None)
    assert found is not None
    tally = run(1, [found])
    assert tally.false + tally.crashes == []


#: The search for each fault starts at a file that is known to show it, and goes on if that changes.
MUTANTS = {
    logit_read_as_probability: 1,
    softmax_over_time: 30,
    function_default_attribute: 5,
    loop_without_condition_input: 24,
    celu_negative_alpha: 1,
    dilated_max_pool: 93,
    folded_constants: 8,
    float32_long_sum: 1,
    gain_too_small: 0,
    stream_without_state: 38,
}


@pytest.mark.parametrize("mutant", MUTANTS)
def test_a_fault_is_found(monkeypatch, mutant):
    assert_found(monkeypatch, mutant, MUTANTS[mutant])
