"""Every scalar operation, on every dtype that it takes, is source that NVRTC accepts."""

import pytest

from ofx.backends.cuda.driver import CudaDriver
from ofx.backends.gpu.codegen.entry import module_source, render_launch
from ofx.compiler.planning.plan import Call
from ofx.core.ir import dtypes, scalar
from ofx.core.ir.index import Axis
from ofx.kernel.loop_ir import Kernel, Store

EVERYWHERE = ["add", "sub", "mul", "div", "rem", "max", "min", "neg", "abs", "eq", "ne", "lt", "le"]
ON_INTEGERS = ["and", "or", "xor", "not", "popcount", "clz", "shl", "shr", "sar"]
BINARY = {*EVERYWHERE, *ON_INTEGERS, "pow", "atan2", "nextafter"} - {"neg", "abs", "not", "popcount", "clz"}
DTYPES = [dtypes.bool_, *dtypes.SIGNED, *dtypes.UNSIGNED, *dtypes.FLOATS]


def everything(dtype):
    at = Axis("i", 100).as_index()
    a, b = (scalar.Load(dtype, slot, at, None) for slot in (0, 1))
    names = {
        "b": ["and", "or", "xor", "not", "eq", "lt"],
        "f": EVERYWHERE + sorted(scalar.MATH) * (dtype.itemsize >= 4),
    }.get(dtypes.kind(dtype), EVERYWHERE + ON_INTEGERS)
    values = [scalar.apply(name, *(a, b)[: 1 + (name in BINARY)]) for name in names]
    values += [scalar.convert(a, other) for other in DTYPES]
    values += [scalar.const(dtypes.identity(name, dtype), dtype) for name in ("max", "min", "mul")]
    stores = [Store(slot, at, value, None, None) for slot, value in enumerate(values, 2)]
    if dtype.itemsize >= 4:
        stores += [Store(len(values) + 2, at, a, None, combine) for combine in ("add", "max")]
    return Kernel(tuple(at.axes), (), (), (), tuple(stores), 0)


def source_of_everything(hardware):
    sources = {render_launch([Call(everything(dtype), ())], hardware, False).source for dtype in DTYPES}
    return module_source(sorted(sources), hardware)


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
def test_every_operation_compiles(architecture):
    pytest.importorskip("cuda.bindings.nvrtc")
    driver = CudaDriver()
    binary = driver.compile(source_of_everything(driver.hardware(architecture)), architecture)
    assert len(binary.kernels) == len(DTYPES)


def test_an_unknown_architecture_is_refused():
    pytest.importorskip("cuda.bindings.nvrtc")
    with pytest.raises(ValueError, match=r"sm_91.*sm_90"):
        CudaDriver().hardware("sm_91")
