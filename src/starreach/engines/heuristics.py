"""The tuning values of the engines, in one frozen record.

No value here can make a bound unsound: each only trades time, memory and tightness. The constants
that soundness rests on are in `base.rounding`, or beside the derivation that needs them.
`benchmarks/ablation.py` measures what the heuristics buy.

Read a field where it is used, as `HEURISTICS.few_parameters`, and do not copy it into a constant
of a module. Then a test or a benchmark can try another value with
`unittest.mock.patch.dict(vars(HEURISTICS), few_parameters=4)`. A kernel takes such a value as an
argument, since numba would compile a global into it.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Heuristics:
    """Every tuning value, grouped by the part of the engines that reads it."""

    # The number of parameters

    #: Up to this many free parameters, input splitting is the main tool. It bisects them all, and
    #: a norm ball around them is kept as an input constraint. With more, `auto` also runs DeepPoly
    #: and a long attack, and hyperplane and ReLU splitting start with as much time.
    few_parameters: int = 8
    #: Input splitting bisects at most this many parameters.
    max_split_parameters: int = 64

    # The input parameterisation

    # The zonotope

    # DeepPoly

    # Stars with constraints, and reachable sets

    # The attack

    #: This many points descend together.
    attack_batch: int = 8
    #: The batch is smaller if its points would together have more values than this.
    attack_max_values: int = 2**24
    #: The steps shrink from the first to the second of these shares of the box's width.
    attack_step_sizes: tuple[float, float] = (0.5, 0.01)
    #: Each step keeps this share of the direction of the one before.
    attack_momentum: float = 0.6

    # Branch and bound


HEURISTICS = Heuristics()
