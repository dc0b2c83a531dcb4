"""Arithmetic on symbolic sizes agrees with that on integers."""

import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tvm_acl_fusion.frontend.sizes import guess
from tvm_acl_fusion.schedules.ops.dims import (
    NotStatic,
    from_tir,
    known_divisor,
    lower_bound,
    new_symbol,
    to_tir,
)

EXPRESSIONS = st.recursive(
    st.sampled_from("hw") | st.integers(-9, 9),
    lambda inner: (
        st.tuples(st.sampled_from([operator.add, operator.sub, operator.mul]), inner, inner)
        | st.tuples(st.sampled_from([operator.floordiv, operator.mod]), inner, st.integers(1, 8))
    ),
    max_leaves=8,
)


def evaluate(expression, values):
    if isinstance(expression, tuple):
        apply, *operands = expression
        return apply(*(evaluate(operand, values) for operand in operands))
    return values.get(expression, expression)


@settings(max_examples=1000)
@given(EXPRESSIONS, st.integers(1, 40), st.integers(1, 40))
def test_the_canonical_form_and_its_bounds_hold_for_any_values(expression, height, width):
    expected = evaluate(expression, {"h": height, "w": width})
    size = evaluate(expression, {"h": new_symbol("h", 1, height), "w": new_symbol("w", 1, width)})
    assert guess(size) == guess(from_tir(to_tir(size))) == expected
    assert (least := lower_bound(size)) is None or least <= expected
    assert expected % (known_divisor(size) or 1) == 0


def test_an_ordering_is_decided_only_by_the_bounds():
    height = new_symbol("h", 1, 224)
    assert height > 0 and (height + 1) // 2 // 2 == (height + 1) // 4
    with pytest.raises(NotStatic):
        assert height > 1
