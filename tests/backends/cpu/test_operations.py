import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from ofx.backends.cpu.codegen import llvm
from ofx.core.ir import dtypes
from ofx.core.ir.scalar import apply, const, convert
from tests.backends.cpu.harness import F32, elementwise

INTEGERS = dtypes.SIGNED + dtypes.UNSIGNED


def pairs(values, dtype):
    values = np.array(values, dtype)
    return np.repeat(values, len(values)), np.tile(values, len(values))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_operations_are_defined_everywhere(dtype):
    info, bits = np.iinfo(dtype), dtype.itemsize * 8
    x, y = pairs([v for v in (info.min, -7, -1, 0, 1, 3, bits - 1, bits, 100, info.max) if v >= info.min], dtype)

    def quotient(a, b):
        return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)

    expected = {
        "div": lambda a, b: quotient(a, b) if b else -1,
        "rem": lambda a, b: a - b * quotient(a, b) if b else a,
        "shl": lambda a, b: a << b if 0 <= b < bits else 0,
        "shr": lambda a, b: a % 2**bits >> b if 0 <= b < bits else 0,
        "sar": lambda a, b: (a + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1) >> (b if 0 <= b < bits else bits),
        "mul": lambda a, b: a * b,
        "max": max,
        "lt": lambda a, b: a < b,
        "abs": lambda a, b: abs(a),
        "clz": lambda a, b: bits - (a % 2**bits).bit_length(),
        "popcount": lambda a, b: (a % 2**bits).bit_count(),
    }
    unary = ("abs", "clz", "popcount")
    got = elementwise(lambda a, b: [apply(name, *[a, b][: 1 if name in unary else 2]) for name in expected], x, y)
    for (name, rule), result in zip(expected.items(), got):
        want = [rule(a, b) % 2**bits for a, b in zip(x.tolist(), y.tolist())]
        assert [value % 2**bits for value in result.tolist()] == want, name


@pytest.mark.parametrize("source", [dtypes.float32, dtypes.float64], ids=str)
def test_float_to_integer_saturates(source):
    sizes = [0, 0.9, 1.5, 127.5, 128, 255.9, 256, 4e4, 7e4, 2**31, 2**32, 2**63, 2**64, 1e30, np.inf, np.nan]
    x = np.array(sizes + [-size for size in sizes], source)
    for got in elementwise(lambda v: [convert(v, dtype) for dtype in INTEGERS], x):
        info = np.iinfo(got.dtype)
        assert got.tolist() == [int(min(max(v, info.min), info.max)) if v == v else 0 for v in x.tolist()]


def test_a_negative_constant_keeps_its_sign_when_widened():
    x = np.arange(5, dtype=np.int64)
    assert_array_equal(elementwise(lambda v: apply("add", v, convert(const(-3, dtypes.int8), v.dtype)), x), x - 3)


def test_maximum_and_comparisons_with_nan():
    x, y = pairs([np.nan, -np.inf, -1, 0, 2, np.inf], F32)
    rules = {"max": np.maximum, "min": np.minimum, "eq": np.equal, "ne": np.not_equal, "le": np.less_equal}
    for got, rule in zip(elementwise(lambda a, b: [apply(name, a, b) for name in rules], x, y), rules.values()):
        assert_array_equal(got, rule(x, y))


@pytest.mark.parametrize("in_hardware", [True, False])
@pytest.mark.parametrize("dtype", dtypes.NARROW_FLOATS, ids=str)
def test_narrow_floats_round_to_nearest_even(dtype, in_hardware, monkeypatch):
    if not in_hardware:
        plain = dataclasses.replace(llvm.host(), features=llvm.host().features - {"f16c"})
        monkeypatch.setattr(llvm, "host", lambda: plain)
    with np.errstate(all="ignore"):
        every = np.arange(2**16, dtype=np.uint16).view(dtype)
        wide = every.astype(F32)
        assert_array_equal(elementwise(lambda v: convert(v, F32), every), wide)
        ties = wide[:-1] / 2 + wide[1:] / 2
        x = np.concatenate(
            [wide, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [65519, 65520, 3.4e38]], dtype=F32
        )
        got = elementwise(lambda v: convert(v, dtype), x)
        assert_array_equal(got.astype(F32), x.astype(dtype).astype(F32))


def test_a_missing_compiler_helper_is_reported_before_it_can_be_called():
    source = "declare void @__truncxysf2()\ndefine void @f() #0 {\n call void @__truncxysf2()\n ret void\n}"
    with pytest.raises(RuntimeError, match="__truncxysf2"):
        llvm.compile_module(source)
