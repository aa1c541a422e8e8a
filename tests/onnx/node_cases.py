"""Runs the node tests that the installed onnx package generates, and sorts them into passed, refused and wrong.

python -m tests.onnx.node_cases [--jit-sample N] [PATTERN]
"""

import argparse
import collections
import random
import re
import sys
import warnings

import numpy as np
import onnx
from onnx import numpy_helper

import ofx
import ofx.numpy as jnp

# They expect NumPy's own draws, so only their shapes and dtypes count here. test_load.py checks the distributions.
RANDOM = re.compile(r"test_bernoulli.*|test_training_dropout(_default)?(_mask)?")


def generate():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        return collect_testcases(None)


def plain(value):
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return None if value is None else np.asarray(value)


def compare(got, wanted, case):
    if not isinstance(wanted, np.ndarray):
        assert (got is None) if wanted is None else len(got) == len(wanted)
        for pair in zip(got or (), wanted or ()):
            compare(*pair, case)
        return
    got = np.asarray(got)
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), (got.shape, got.dtype, wanted.shape, wanted.dtype)
    if RANDOM.fullmatch(case.name):
        return
    if not jnp.issubdtype(got.dtype, jnp.inexact):
        return np.testing.assert_array_equal(got, wanted)
    # onnx's own runner allows bfloat16 two units in the last place.
    rtol = max(case.rtol, 2**-6) if got.dtype == jnp.bfloat16 else case.rtol
    wide = np.complex128 if got.dtype.kind == "c" else np.float64
    np.testing.assert_allclose(got.astype(wide), wanted.astype(wide), rtol, case.atol)


def under_jit(function, params, inputs):
    """The results with as many inputs traced as the shapes allow, or None if they depend on the first."""
    arrays = ofx.tree.map(lambda x: jnp.asarray(x, x.dtype), inputs)
    everything = range(len(inputs))
    floats = [i for i in everything if not (isinstance(inputs[i], np.ndarray) and inputs[i].dtype.kind in "ib")]
    for places in everything, floats, everything[:1]:

        def partly(params, traced):
            return function(params, *(traced.get(i, x) for i, x in enumerate(inputs)))

        try:
            return ofx.jit(partly)(params, {i: arrays[i] for i in places})
        except ofx.errors.ConcretizationTypeError:
            continue
    return None


def judge(case, jit):
    """The class of a case, and for one that does not pass, why."""
    try:
        function, params = ofx.onnx.load(case.model)
    except ofx.onnx.UnsupportedError as error:
        return "refused", "; ".join(error.features)
    verdict, stage = "passed", "eagerly"
    try:
        for inputs, outputs in case.data_sets:
            inputs, outputs = plain(list(inputs)), plain(list(outputs))
            compare(function(params, *inputs), outputs, case)
            stage = "under jit"
            if jit and (results := under_jit(function, params, inputs)) is not None:
                compare(results, outputs, case)
                verdict = "passed, also under jit"
    except Exception as error:
        return "wrong", f"{stage}: {type(error).__name__} {' '.join(str(error).split())[:330]}"
    return verdict, ""


def main(cases=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--jit-sample", type=int, help="compile only this many cases, chosen with a fixed seed")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "partly .* has been compiled")
    cases = [case for case in cases or generate() if re.search(options.pattern, case.name)]
    names = sorted(case.name for case in cases)
    compiled = set(names if options.jit_sample is None else random.Random(0).sample(names, options.jit_sample))
    counts, refusals = collections.Counter(), collections.Counter()
    for case in cases:
        verdict, reason = judge(case, case.name in compiled)
        counts[verdict] += 1
        if verdict == "wrong":
            print(case.name, reason, flush=True)
        elif verdict == "refused":
            refusals.update(reason.split("; "))
    print("Refused:", ", ".join(f"{reason} ({count})" for reason, count in refusals.most_common()))
    print(
        f"Of {len(cases)} in onnx {onnx.__version__}:", "; ".join(f"{n} {kind}" for kind, n in sorted(counts.items()))
    )
    return bool(counts["wrong"]) or (not options.pattern and len(cases) - counts["refused"] < 1400)


if __name__ == "__main__":
    sys.exit(main())
