"""What a comparison says of how fast its arms learn, on curves whose values are worked by hand."""

import pytest

from jaxagents.runs.comparison import tables
from jaxagents.runs.comparison.arms import compare, pool_seeds
from jaxagents.runs.logs.reader import find_runs
from tests.runs.report.logs import score, write_run


def write_arm(folder, tokens_a_step, *curves):
    """A run for each curve, which is scored every 10 steps."""
    for seed, curve in enumerate(curves):
        evals = [score(10 * n, value) for n, value in enumerate(curve)]
        config = {"seed": seed, "team_options.style": folder.name}
        steps = evals[-1]["step"]
        write_run(folder / f"seed-{seed}", steps, evals, config, tokens=lambda n: tokens_a_step)


def compared(folder, reach=None):
    return compare(pool_seeds(find_runs([folder])), reach)


def test_arms_that_end_alike_are_ranked_by_their_tokens_and_not_their_steps(tmp_path):
    write_arm(tmp_path / "a", 10, [0, 0.8, 1], [0, 0.6, 1])
    write_arm(tmp_path / "b", 20, [0, 1, 1], [0, 1, 1])
    a, b = rows = compared(tmp_path)
    # Both cover 200 tokens, in which b only gets to its first evaluation.
    assert (a["area_tokens"], a["reach"]) == (200, 0.5)
    assert (a["areas"], b["areas"]) == (pytest.approx([0.65, 0.55]), [0.5, 0.5])
    assert (b["area_versus_first"], b["area_versus_first_ci"]) == pytest.approx(
        (-0.1, 0.6353), 1e-3
    )
    assert (a["tokens_to_reach"], b["tokens_to_reach"]) == pytest.approx((875 / 12, 100))
    headings, _, second = tables.as_table(rows)
    assert dict(zip(headings, second, strict=True))["Tokens to reach 0.500"] == "100 ± 0"


def test_no_mean_is_given_over_only_the_seeds_that_reach_the_score(tmp_path):
    write_arm(tmp_path / "a", 10, [0, 0.9, 0.9], [0, 0.2, 0.3])
    (row,) = rows = compared(tmp_path, reach=0.9)
    assert (row["tokens_to_reach"], row["seeds_that_reach"]) == (None, 1)
    assert "reached by 1 of 2" in tables.as_table(rows)[1]
    assert compared(tmp_path, reach=0)[0]["tokens_to_reach"] == 0


def test_a_start_and_an_end_are_no_curve(tmp_path):
    write_arm(tmp_path / "a", 10, [0, 1], [0, 1])
    (row,) = rows = compared(tmp_path)
    assert (row["area"], row["tokens_to_reach"]) == (None, None)
    assert "Area" not in tables.as_table(rows)[0]
    assert "set eval.every" in tables.caption(rows)
