"""Polynomials with exact coefficients, in which two spellings of a gradient come out equal."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from fractions import Fraction

# Symbols, each with its power, which may be negative.
Monomial = frozenset[tuple[Hashable, int]]


@dataclasses.dataclass(frozen=True)
class Polynomial:
    terms: frozenset[tuple[Monomial, Fraction]]

    @staticmethod
    def of(terms: Iterable[tuple[Monomial, Fraction]]) -> "Polynomial":
        totals: dict[Monomial, Fraction] = defaultdict(Fraction)
        for monomial, factor in terms:
            totals[monomial] += factor
        return Polynomial(frozenset(each for each in totals.items() if each[1]))

    def __add__(self, other: "Polynomial") -> "Polynomial":
        return Polynomial.of([*self.terms, *other.terms])

    def __sub__(self, other: "Polynomial") -> "Polynomial":
        return self + number(-1) * other

    def __mul__(self, other: "Polynomial") -> "Polynomial":
        return Polynomial.of((_times(a, b), x * y) for a, x in self.terms for b, y in other.terms)

    def __pow__(self, power: int) -> "Polynomial":
        if len(self.terms) != 1:
            return self * self if power == 2 else symbol(("power", self, power))
        [(monomial, factor)] = self.terms
        return Polynomial.of(
            [(frozenset((s, n * power) for s, n in monomial if power), factor**power)]
        )

    @property
    def symbols(self) -> set[Hashable]:
        return {each for monomial, _ in self.terms for each, _ in monomial}

    def summed(self, varies: Callable[[Hashable], bool]) -> "Polynomial":
        """Along an axis. A symbol that doesn't vary along it comes out of the sum."""

        def summed(monomial: Monomial) -> Monomial:
            inside = frozenset(each for each in monomial if varies(each[0]))
            return _times(monomial - inside, frozenset([(("sum", inside), 1)]))

        return Polynomial.of((summed(monomial), factor) for monomial, factor in self.terms)


def number(value: float) -> Polynomial:
    return Polynomial.of([(frozenset(), Fraction(value))])


def symbol(name: Hashable) -> Polynomial:
    return Polynomial.of([(frozenset([(name, 1)]), Fraction(1))])


def _times(first: Monomial, second: Monomial) -> Monomial:
    powers = Counter(dict(first))
    powers.update(dict(second))
    return frozenset(each for each in powers.items() if each[1])
