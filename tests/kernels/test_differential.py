"""The CPU kernels against the array code, on seeded random calls at users' sizes and extremes.

`make test` runs 50 cases, `make test-full` 200 and `make differential` 20,000. A failure names its
seed, for `--first-case` and `--cases=1`.
"""

import pytest
from differential import draw_call
from routes import counted_routes

PARTS = 8


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.full(when=lambda case: case.part >= 2)
def test_random_calls_equal_the_array_code(part, pytestconfig):
    first, failures, rows = pytestconfig.getoption("first_case"), [], 0
    with counted_routes() as routes:
        for seed in range(first + part, first + pytestconfig.getoption("cases"), PARTS):
            call = draw_call(seed)
            rows += call.scores.numel() // call.scores.shape[1]
            try:
                call.check()
            except Exception as error:
                failures.append(f"seed {seed}: {error!r:.300} in {call}")
    print(f"{rows} rows; stages taken over all of their calls: {dict(routes)}")
    assert not failures, "\n".join(failures)


def test_a_tree_whose_step_loses_its_weights():
    draw_call(9047).check()
