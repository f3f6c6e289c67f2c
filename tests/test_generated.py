"""Generated programs give `jax.jit`'s results.

To run many: `python tests/test_generated.py COUNT SEED`. It prints each failing case, and
`generated.workers.check_case` takes what it printed.
"""

import collections

import pytest
from generated.command import described, main
from generated.families import FAMILIES, case_at
from generated.workers import outcomes

SEED, CASES_PER_FAMILY = 0, 5


@pytest.fixture(scope="module")
def by_family():
    numbers = collections.defaultdict(list)
    for number in range(5000):
        numbers[case_at(SEED, number)[0]].append(number)
    chosen = {n: family for family, found in numbers.items() for n in found[:CASES_PER_FAMILY]}
    found = collections.defaultdict(list)
    for outcome in outcomes(chosen, SEED):
        found[chosen[outcome.number]].append(outcome)
    return found


@pytest.mark.parametrize("family", FAMILIES)
def test_generated_programs_match_jit(by_family, family):
    failures = [described(each, SEED) for each in by_family[family] if "failed" in each.tags]
    assert not failures, "\n".join(failures)
    assert any("checked" in each.tags for each in by_family[family]), "nothing was rewritten"


if __name__ == "__main__":
    raise SystemExit(main())
