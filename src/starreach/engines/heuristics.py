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
from typing import NamedTuple


class WorkerTurns(NamedTuple):
    """How branch and bound hands work to one kind of worker."""

    #: A strategy runs alone for this many seconds before such workers pay.
    after: float
    #: A turn then lasts this many seconds.
    seconds: float
    #: A turn starts from at most this many branches.
    branches: int


@dataclass(frozen=True)
class Heuristics:
    """Every tuning value, grouped by the part of the engines that reads it."""

    # The number of parameters

    #: Up to this many free parameters, input splitting is the main tool. It bisects them all, and
    #: a norm ball around them is kept as an input constraint. With more, `auto` also runs DeepPoly,
    #: a long attack and hyperplane splitting, and ReLU splitting starts with the most time. Up to
    #: twice as many, it tries branching before DeepPoly.
    few_parameters: int = 8
    #: Input splitting bisects at most this many parameters.
    max_split_parameters: int = 64

    # The input parameterisation

    #: The model's linear prefix is precomputed for a set with up to this many coefficients.
    max_precomputed_coefficients: int = 32
    #: Box noise whose norm is under this share of a ball's radius is added to that radius.
    absorbed_box_noise: float = 1e-3
    #: Frames are factorised together while their samples and spectra hold this many numbers.
    frame_batch_values: int = 2_000_000

    # The zonotope

    #: Programs with this many multiplications use float32 generators, which are twice as fast.
    float32_min_work: int = 20_000
    #: A pass looks at the clock after about this many multiplications for one noise symbol.
    deadline_stride: int = 1_000_000
    #: Order reduction removes the smallest noise symbols, up to this share of the total radius.
    reduction_share: float = 1e-3
    #: Blocks gain at least this many noise symbols between two reductions.
    reduction_period: int = 2048
    #: Past this many noise symbols in one block, large ones are removed too.
    max_symbols: int = 24_000
    #: The same holds once all live generators take this many bytes.
    max_generator_bytes: int = 300 * 2**20
    #: Order reduction scores a whole 1-ball as this many times its largest noise symbol.
    budget_weight: float = 2.0
    #: A sequence of more steps than this may first be tried with a low-order pass.
    low_order_min_steps: int = 64
    #: It must also be able to make more noise symbols than this.
    low_order_min_symbols: int = 72_000
    #: A low-order pass keeps at most this many noise symbols.
    low_order_symbols: int = 3000
    #: Order reduction waits until wide blocks have cost this many multiplications for each entry
    #: that it must read.
    reduction_payback: int = 16
    #: It does not wait once the live blocks have this many entries.
    reduction_max_entries: int = 2**24
    #: However narrow the blocks are, it runs at this many times its period in noise symbols.
    reduction_sweep: int = 16
    #: Ellipsoidal order reduction costs the cube of the live values, so it takes at most this many.
    ellipsoid_max_values: int = 512
    #: It runs after this many new noise symbols for each live value.
    ellipsoid_period: int = 4
    #: It first runs after this many new noise symbols.
    ellipsoid_first: int = 800
    #: It waits for the point with the fewest live values in this many time steps.
    ellipsoid_wait: int = 4
    #: It no longer runs once only this share of the program's multiplications is left.
    ellipsoid_last_share: float = 0.04
    #: It pays once a program's multiplications, times its noise symbols, come to this.
    ellipsoid_min_work: float = 4e9

    # DeepPoly

    #: This many forms are substituted together: enough for BLAS, and few enough to stay in cache.
    substitution_batch: int = 192
    #: Pre-activation bounds that are this narrow are not tightened by back-substitution.
    substitution_min_width: float = 1e-5
    #: DeepPoly spends this share of its time on pre-activation bounds, and the rest on finishing.
    tightening_share: float = 0.7
    #: A deep, wide network has at least this many non-linear layers.
    deep_min_layers: int = 8
    #: Its layers, times the values that may get a noise symbol, are over this.
    deep_min_symbols: int = 2_500_000
    #: It loads inputs at least this often for each layer. A recurrent network does so less often.
    deep_layer_steps: float = 4
    #: In a deep, wide network, a smooth function counts as unstable from this width on.
    triage_smooth_width: float = 0.01
    #: Once this share of a layer is unstable all of it is tightened, which helps later intervals.
    triage_whole_layer: float = 0.5
    #: A layer is judged once this many of its bounds have been tightened.
    triage_trials: int = 8
    #: The rest of it is skipped if those kept over this share of their width on average.
    triage_kept_width: float = 0.8
    #: The rest is also skipped if over this share of the layer stays unstable.
    triage_unstable_share: float = 0.25
    #: Step k of slope optimisation turns the planes by the share slope_step / (k + slope_delay).
    slope_step: float = 1.0
    #: A longer delay makes the first steps shorter.
    slope_delay: float = 3.0
    #: Earlier witnesses have this share in the point that the planes are turned towards.
    slope_momentum: float = 0.5
    #: A plane that can cost under this share of the bound is left alone.
    slope_negligible: float = 1e-6
    #: Slope optimisation gives up if this many times its recent gain would not close the gap.
    slope_hope: float = 4.0
    #: The recent gain is that of this many steps.
    slope_recent_steps: int = 4
    #: A ReLU network with more inputs, neurons and atoms than this is not laid out as one matrix.
    relu_max_neurons: int = 2_500

    # Stars with constraints, and reachable sets

    #: Of a smooth function's units, the widest that make up this share of its error get LP ranges.
    lp_range_share: float = 0.5
    #: They get none once the constraints hold this many numbers, as DeepPoly's are nearly as good.
    lp_range_entries: int = 50_000
    #: LPs for pre-activation bounds may take this share of the time that is left.
    lp_range_time: float = 0.6
    #: With this many multiplications, `reach` keeps a box's generators in float32.
    reach_float32_work: int = 50_000_000
    #: `auto` goes on to DeepPoly if the input's variables make up less of the outputs' width. The
    #: second share holds from `reach_costly_work` multiplications on, where DeepPoly is slow.
    reach_linear_share: tuple[float, float] = (1 / 2, 1 / 3)
    reach_costly_work: int = 200_000
    #: A deep, wide network does so by any method, unless they make up this much of every output.
    reach_deep_linear_share: float = 0.9
    #: A reachable set remembers at most this many calls of `reach`, as each repeats the earlier
    #: ones.
    reach_max_layers: int = 64
    #: Exact splitting gets this share of the time. The rest is for a cover of its open branches.
    reach_splitting_share: float = 0.85

    # Sampling

    #: This many corners and draws are run before the first attack.
    first_samples: int = 32
    #: A set with few parameters gets only this many of them for each parameter.
    samples_per_parameter: int = 8
    #: At most this many corners of a set are run.
    sampled_corners: int = 96
    #: Batches grow from the first to the second of these numbers of points.
    sampling_batch: tuple[int, int] = (8, 512)
    #: A batch is smaller if its inputs would together have more values than this.
    sampling_values: int = 2**22
    #: This share of the time of branch and bound goes to further points.
    branch_sampling_share: float = 0.04
    #: No more points are drawn for a query once this many have been.
    max_draws: int = 20_000
    #: A query that ends in a tie gets this many more points.
    tie_draws: int = 1000
    #: The estimate of a probability gets about this share of the time.
    estimate_share: float = 0.2
    #: It takes at most this many draws if the proved bracket is already tight.
    tight_draws: int = 2000

    # The attack

    #: This many points descend together.
    attack_batch: int = 8
    #: The batch is smaller if its points would together have more values than this.
    attack_max_values: int = 2**24
    #: The steps shrink from the first to the second of these shares of the box's width.
    attack_step_sizes: tuple[float, float] = (0.5, 0.01)
    #: Each step keeps this share of the direction of the one before.
    attack_momentum: float = 0.6
    #: A margin this far under 0, beside the size of the outputs, may be a tie: the room that the
    #: cross-check asks for lowers it.
    tie_depth: float = 1e-3
    #: The bound must then be this near to that margin, which is one float32 rounding. The second
    #: figure is for a model in float64, and leaves room for the rounding of the bound itself.
    tie_width: tuple[float, float] = (2.0**-24, 2.0**-36)
    #: The first attack of `auto` takes this many steps.
    first_attack_steps: int = 10
    #: An attack that runs alone, or inside a branch, takes this many steps.
    branch_attack_steps: int = 15
    #: The long attack has this many batches, and this many steps for each.
    long_attack: tuple[int, int] = (6, 40)

    # Branch and bound

    #: A strategy's share of the time falls with this power of its forecast.
    forecast_power: float = 5
    #: Each strategy keeps this share of the best one's time, since a forecast can be wrong.
    least_strategy_share: float = 0.04
    #: Forecasts and bounds are renewed whenever the time spent has grown by this factor.
    review_factor: float = 1.15
    #: After this share of the time-out, a search that is not forecast to finish splits its largest
    #: branches first.
    largest_first_after: float = 0.25
    #: Each strategy starts as if it had run for this many seconds, so that the likeliest go first.
    head_start: float = 0.01
    #: A branch with no finite bound has this deficit.
    unbounded_deficit: float = 10.0
    #: A branch's deficit grows by this times the share of its pass that was skipped.
    skipped_deficit: float = 6.0
    #: This share of the time goes to attacks inside open branches.
    branch_attack_share: float = 0.1
    #: A strategy's open branches wait in order until they fill this memory. Then the search goes
    #: on depth first.
    frontier_bytes: int = 2**26
    #: These are the turns of threads, which cost little to start.
    thread_turns: WorkerTurns = WorkerTurns(0.02, 0.02, 2)  # noqa: RUF009
    #: These are the turns of processes.
    process_turns: WorkerTurns = WorkerTurns(1.0, 0.5, 8)  # noqa: RUF009
    #: A turn lasts at least this share of its strategy's time so far, as hand-overs cost time.
    turn_share: float = 0.03

    # Input splitting

    #: In the branching score, a parameter's own generator has this weight beside the errors that
    #: it causes. A split does not shrink that term in the worse half, but may close the other.
    generator_weight: float = 0.1
    #: The parameter with the greatest product of its relative width and this power of its score is
    #: split. With 0 that is the widest.
    score_power: float = 4.0
    #: Domain contraction drops the part of a box whose bound is above this share of the margin.
    contraction_floor: float = 1e-3
    #: The bounds have blown up at a time step if new error is this share of a gate's output. After
    #: two such steps in a row the gates saturate, and the rest of the pass is skipped.
    blow_up_share: float = 0.7
    #: One in this many such passes is run to its end all the same, in case its bound is of use.
    blow_up_probes: int = 16
    #: That bound is of use if it makes up this share of what its parent's lacks.
    useful_gain: float = 0.005

    #: A partition keeps the memory for this many properties, each of which is a way to fail.
    partition_strategies: int = 6
    #: It takes the margin to be this small, so that contraction goes close up to the boundary.
    partition_scale: float = 1e-6

    # Input splitting with the mesh domain

    #: A mesh over one, two, three or four parameters has up to this many nodes.
    mesh_nodes: tuple[int, ...] = (128, 320, 700, 1300)
    #: With more parameters than this, a mesh pays only where a zonotope's order is worth reducing.
    mesh_few_axes: int = 3
    #: A mesh has fewer nodes if its live values would otherwise hold more numbers than this.
    mesh_values: int = 2**23
    #: A probe has this many cells along each of its axes.
    mesh_probe_cells: tuple[int, ...] = (15, 5, 3, 2)
    #: An error gets a noise symbol once it is this share of its operation's mean deviation.
    mesh_symbol_share: float = 0.005
    #: A pass ends once its deviations are this share of the values' magnitudes, plus 2.
    mesh_blow_up: float = 0.5
    #: At first, a box gets a pass if it is at most this long.
    mesh_first_length: float = 0.16
    #: After a pass whose errors outgrew the margins, the limit is this share of that box's length.
    mesh_shortening: float = 0.7
    #: After any other, it is at least that length times this power of the margins over the errors.
    mesh_room_power: float = 0.2
    #: That factor is at most this.
    mesh_growth: float = 1.5
    #: Local operations count for this share in a box's length, as their errors do not compound.
    mesh_local_length: float = 0.05
    #: They count for this much more when the nodes are shared out among the axes.
    mesh_local_nodes: float = 0.7
    #: A box that is this many times shorter than the limit starts to get fewer nodes.
    mesh_short_nodes: float = 2.0
    #: Open cells are covered by blocks that they fill to this share.
    mesh_fill: float = 0.4

    # Hyperplane splitting

    #: The state is split ahead of the first step at which new error is this share of an output.
    first_error_share: float = 0.2
    #: Behind a front end, whose errors no split of the state can shrink, it is this share.
    front_end_error_share: float = 0.12
    #: Errors compound, so a step counts by only this power of the error that it makes.
    step_error_power: float = 0.05
    #: A split before the branch's latest one, and one at the same step, count for these shares.
    earlier_split_worth: tuple[float, float] = (0.3, 0.85)
    #: A band of a front end is split instead if its error is this share of the front end's.
    dominant_band_share: float = 0.1
    #: A pass keeps only this many of the latest constraints.
    max_slabs: int = 12
    #: This many of the weakest clauses are bounded under the constraints.
    max_constrained_clauses: int = 64
    #: With under this many multiplications for each operation, a pass spends most of its time in
    #: Python, so its workers must be processes.
    light_operation: int = 1500

    # ReLU splitting

    #: The compiled search takes this many steps of gradient ascent on α and β for each clause, when
    #: it splits inputs and when it splits ReLUs.
    ascent_steps: tuple[int, int] = (6, 12)
    #: It evaluates this many random points for each branch.
    random_points: int = 3
    #: One call of its kernel does about this many weights times branches.
    relu_call_work: int = 1_000_000
    #: It tightens all pre-activation bounds only up to this many multiplications, as that cannot
    #: be interrupted.
    max_tightening: float = 1e9
    #: These are the steps of DeepPoly's slope optimisation at the root. Later steps are shorter.
    first_slope_steps: range = range(30)
    #: These are its steps after a split, which start from good slopes.
    later_slope_steps: range = range(3, 9)
    #: DeepPoly splits at most this many ReLUs on one path.
    deeppoly_splits: int = 16
    #: It gives up unless this share of the heights of that many chords would close the gap.
    chord_yield: float = 0.4
    #: Splitting by LP starts with this share of the time, as its branches cost far more.
    lp_prior: float = 0.02


HEURISTICS = Heuristics()
