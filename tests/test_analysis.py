import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shortcutloc as sl
from shortcutloc.stats.contributions import interactions, named_sets, sample_orders, subsets
from shortcutloc.stats.estimates import resampled_errors
from shortcutloc.stats.shares import estimate_shares


def errors_of(game, n_blocks=4, sets=None):
    """A table in which both measures of a set are `game(set)`, as shares of a gap of 0.4."""
    rows = [("clean", "all", 0.3), ("skewed", "all", 0.7)]
    for part in sets or subsets(n_blocks)[1:-1]:
        name = "+".join(map(str, part))
        rows += [("clean", name, 0.7 - 0.4 * game(part)), ("skewed", name, 0.3 + 0.4 * game(part))]
    return pd.DataFrame(rows, columns=["anchor", "shared", "clean_error"]).assign(seed=0)


def shapley(game):
    shares = sl.contributions(errors_of(game), 4).query("view == 'shapley'")
    assert np.allclose(shares["encoding"], shares["forgetting"])
    return shares["encoding"].to_numpy()


GAMES = st.lists(st.floats(0, 1), min_size=14, max_size=14).map(lambda v: dict(zip(subsets(4), [0, *v, 1])).get)


@given(GAMES, GAMES)
def test_shapley_shares_are_efficient_linear_and_symmetric(first, second):
    assert shapley(first).sum() == pytest.approx(1)
    assert np.allclose(shapley(lambda s: (first(s) + second(s)) / 2), (shapley(first) + shapley(second)) / 2)
    assert np.allclose(shapley(lambda s: first(tuple(sorted(3 - i for i in s)))), shapley(first)[::-1])


def test_a_block_that_adds_nothing_gets_nothing_and_a_needed_pair_interacts():
    def game(part):
        return float(0 in part and 2 in part)

    assert np.allclose(shapley(game), [0.5, 0, 0.5, 0])
    assert np.allclose(interactions(errors_of(game), 4)["encoding"], [0, 1, 0, 0, 0, 0])


def test_sampled_orders_come_with_error_bars_that_hold_the_truth():
    def game(part):
        return (len(part) / 9) ** 2

    sets = named_sets("all", 9, sample_orders(9, 40, seed=0))
    shares = sl.contributions(errors_of(game, 9, sets).assign(orders=40), 9).query("view == 'shapley'")
    misses = (shares["encoding"] - 1 / 9).abs() / shares["encoding_order_se"]
    assert shares["encoding"].sum() == pytest.approx(1) and 0.5 < misses.max() < 3.5


def test_a_diverged_network_leaves_the_single_view_and_stays_flagged_in_the_prefix_view():
    errors = errors_of(lambda part: -0.5 if part == (0,) else 0.5, 3).assign(skewed_error=0.1)
    errors.loc[(errors["anchor"] == "clean") & (errors["shared"] == "0"), "skewed_error"] = 0.2
    shares = sl.contributions(errors, 3).set_index(["view", "block"])
    assert np.isnan(shares.loc[("single", 0), "encoding"]) and shares.loc[("single", 0), "forgetting"] == pytest.approx(
        -0.5
    )
    assert shares.loc["prefix", "diverged"].tolist() == [True, True, False]
    assert shares.loc["prefix", "encoding"].sum() == pytest.approx(1)


@pytest.mark.parametrize("repeats", [1, 5])
@pytest.mark.thorough
def test_the_bootstrap_covers_the_true_share(repeats):
    """Networks fail on the same hard images, and with `repeats` each patient gives several equal images."""
    rng, rates, covered, trials = np.random.default_rng(0), np.array([0.1, 0.5, 0.2, 0.2]), 0, 120
    errors = pd.DataFrame(itertools.product(["all", "0"], ["clean", "skewed"]), columns=["shared", "anchor"])
    for _ in range(trials):
        draws = np.where(rng.random((4, 300)) < 0.7, rng.random(300), rng.random((4, 300)))
        wrong = np.repeat(draws < rates[:, None], repeats, 1).astype(float)
        replicates = resampled_errors(wrong, np.repeat(np.arange(300), repeats))
        share = estimate_shares(errors.assign(seed=0, clean_error=wrong.mean(1)), replicates, 2).summary.iloc[0]
        covered += share["encoding_low"] <= 0.75 <= share["encoding_high"]
    print(f"coverage with {repeats} images a patient: {covered / trials:.3f}")
    assert 0.89 <= covered / trials <= 0.995
