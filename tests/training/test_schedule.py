import pytest

from starreach.training.recipes import RECIPES, Schedule


def test_the_default_is_appendix_g():
    for t in range(61):
        assert Schedule().db(t) == pytest.approx(-70 - (200 - 70) ** (1 - t / 60))
        assert Schedule().kappa(t) == (1 - t / 60 if t < 30 else 1 / 2)


def test_the_noise_rises_to_the_chosen_level():
    levels = [Schedule(final_db=-45, stages=7).db(t) for t in range(8)]
    assert levels == sorted(levels)
    assert (levels[0], levels[-1]) == (-200, -45)


@pytest.mark.parametrize(
    ("stage", "accuracy", "provability", "expected"),
    [(3, 0.85, 0.8, 4), (3, 0.84, 0.84, 3), (3, 1, 0.79, 3), (60, 1, 1, 60)],
)
def test_a_stage_ends_only_after_a_good_epoch(stage, accuracy, provability, expected):
    assert Schedule().advance(stage, accuracy, provability) == expected


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("dac_fsdd", (256, 200, 10, 40, 1e-3, 5)),
        ("dac_speech_commands", (512, 400, 10, 40, 1e-3, 50)),
    ],
)
def test_presets_are_table_3(name, table):
    recipe = RECIPES[name]
    front = recipe.front_end
    shape = (front.frame_length, front.frame_step, front.filters, recipe.units)
    assert (*shape, recipe.learning_rate, recipe.batch_size) == table
