"""Generated programs give `jax.jit`'s results.

To run many: `python tests/test_generated.py COUNT SEED`. It prints each failing case, and
`generated.workers.check_case` takes what it printed.
"""

import collections

import pytest
from generated.command import described, main
from generated.families import FAMILIES, case_at
from generated.workers import outcomes

SEED, CASES_PER_FAMILY = 0, 4
# Each part starts a process.
PARTS = 2


@pytest.mark.parametrize("part", range(PARTS))
def test_generated_programs_match_jit(part):
    families = [*FAMILIES][part::PARTS]
    numbers = collections.defaultdict(list)
    for number in range(5000):
        numbers[case_at(SEED, number)[0]].append(number)
    chosen = {n: family for family in families for n in numbers[family][:CASES_PER_FAMILY]}
    found = list(outcomes(chosen, SEED))
    failures = [described(each, SEED) for each in found if "failed" in each.tags]
    assert not failures, "\n".join(failures)
    rewritten = {chosen[each.number] for each in found if "checked" in each.tags}
    assert rewritten == set(families)


if __name__ == "__main__":
    raise SystemExit(main())
