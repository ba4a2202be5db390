import pytest

from fastproto.driver.recipes import ENCODERS, SCHEDULES, adjusted, published_recipe


def rates(recipe, steps):
    return [recipe.rate * SCHEDULES[recipe.schedule](step / recipe.steps) for step in steps]


def test_warm_drops_its_rate_at_60_and_80_percent():
    assert rates(published_recipe("warm-qge", 1), [2399, 2400, 3199, 3200]) == pytest.approx([1e-4, 1e-5, 1e-5, 1e-6])
    assert published_recipe("warm", 5).steps == 8000


def test_episodic_recipe_halves_every_5000_steps():
    assert rates(published_recipe("attmpti", 5), [4999, 5000, 39_999]) == pytest.approx([1e-3, 5e-4, 1e-3 / 128])
    assert [SCHEDULES["waves"](step / 40_000) for step in (0, 10_000, 20_000)] == pytest.approx([1, 0, 1])


def test_pretraining_halves_after_50_epochs():
    assert rates(adjusted(ENCODERS["dgcnn"].pretraining, {}, 1, 100 * 7 * 16), [349, 350, 699]) == pytest.approx(
        [1e-3, 5e-4, 5e-4]
    )


def test_more_processes_see_the_same_number_of_episodes():
    plans = [adjusted(published_recipe("coseg", 1), {}, processes) for processes in (1, 4, 3, 8)]
    assert [(plan.batch_size, plan.steps) for plan in plans] == [(4, 10_000), (4, 10_000), (6, 6667), (8, 5000)]
    with pytest.raises(ValueError, match="cannot be shared by 2"):
        adjusted(published_recipe("warm", 1), {"batch_size": 1}, 2)
