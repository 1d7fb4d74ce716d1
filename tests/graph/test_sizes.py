"""The arithmetic of sizes, against the same arithmetic on numbers."""

import contextlib
import operator
import random

import pytest

from onnxfix._graph import symbolic
from onnxfix._graph.sizes import Size, Unknown

STEPS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (operator.floordiv, operator.floordiv),
    (Size.smaller, min),
    (Size.larger, max),
]


def formulas(rng):
    """Values for the atoms, and pairs of a formula and the number that it must give."""
    values = {"a": rng.randint(0, 9), "b": rng.randint(0, 9), Unknown("c", -2, 5): rng.randint(-2, 5)}
    pairs = [(Size.of(atom), value) for atom, value in (*values.items(), *((n, n) for n in (-1, 0, 1, 2, 4, 6)))]
    for _ in range(12):
        (first, a), (second, b) = rng.choices(pairs, k=2)
        on_sizes, on_numbers = rng.choice(STEPS)
        with contextlib.suppress(ArithmeticError):
            pairs.append((on_sizes(first, second), on_numbers(a, b)))
    return values, pairs


@pytest.mark.parametrize("seed", range(4))
def test_every_claim_about_a_formula_holds_for_numbers(seed):
    rng = random.Random(seed)
    for _ in range(60):
        values, pairs = formulas(rng)
        for size, number in pairs:
            assert size.substituted(values.get) == Size.of(number), size
            assert size.least <= number <= size.most, size
            other, its_number = rng.choice(pairs)
            assert size.equals(other) in (None, number == its_number)
            assert (repr(size) == repr(other)) == (size == other)
            assert (size * other).over(other) == size or other == Size.of(0)
            if (ratio := size.over(other)) is not None:
                assert ratio.substituted(values.get).offset * its_number == number
            if number == 0 and symbolic.vanishes_with(symbolic.as_dim(size), symbolic.as_dim(other)):
                assert its_number == 0


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("a + b", "b + a"),
        ("(a + b)*2 - a", "a + 2*b"),
        ("(a - 1)//2 + 1", "(a + 1)//2"),
        ("(2*a)//4", "a//2"),
        ("(a*b + a)//a", "b + 1"),
    ],
)
def test_equal_formulas(first, second):
    assert Size.parse(first) == Size.parse(second) is not None


@pytest.mark.parametrize("text", ["batch size", "a/2", "2**a", "f(a)", "a//0", "1.5*a", "", "(" * 900])
def test_text_that_is_no_formula(text):
    assert Size.parse(text) is None


def test_bounds_follow_from_those_of_the_names():
    size = symbolic.as_dim(Size.parse("(past + new + 1)//2"))
    assert symbolic.upper_bound(size, {"past": (0, 256), "new": (1, 64)}) == 160
    assert symbolic.upper_bound(size, {"past": (0, 256)}) is None


def test_a_long_chain_of_nodes_does_not_make_an_endless_formula():
    size = "n"
    for step in range(100):
        size = symbolic.clipped(symbolic.total([size, f"m{step}", -1]))
    assert size is None
