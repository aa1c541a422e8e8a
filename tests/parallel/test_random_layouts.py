"""Random programs give the interpreter's answer on random meshes, from and to random layouts."""

import random

import numpy as np
import pytest

import ofx
from ofx.core.tracing.array import type_of
from ofx.core.tracing.staging import stage
from tests.compiler.corner_programs import assert_identical, corner_case
from tests.compiler.random_programs import random_case, seeds

SHAPES = [(2,), (3,), (8,), (2, 2), (2, 3), (4, 2), (1, 5), (2, 2, 2)]


def random_spec(rng, mesh, ndim):
    if rng.random() < 0.15:
        return None
    splits, partial = [[] for _ in range(ndim)], []
    for name in rng.sample(mesh.axis_names, len(mesh.axis_names)):
        rng.choice([*splits, *splits, *splits, partial, []]).append(name)
    return ofx.P(*splits, unreduced=partial)


@pytest.mark.parametrize("seed", seeds(80))
def test_partitioned_program_equals_the_interpreter(seed):
    rng = random.Random(seed)
    function, arrays = random_case(seed + 10_000)
    program, captured = stage(lambda *xs: function(list(xs)), [type_of(x) for x in arrays])
    expected = program.interpret(*map(np.asarray, captured), *arrays)
    shape = rng.choice(SHAPES)
    mesh = ofx.make_mesh(shape, tuple("xyz"[: len(shape)]))
    in_specs, out_specs = ([random_spec(rng, mesh, x.ndim) for x in side] for side in (arrays, expected))
    results = ofx.shard(function, mesh, (in_specs,), out_specs if seed % 2 else None)(arrays)
    for got, want, spec in zip(results, expected, out_specs, strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-4 * np.abs(want).max() + 4e-6, equal_nan=False)
        assert got.sharding.spec == spec if seed % 2 and spec is not None else not got.sharding.spec.unreduced


@pytest.mark.parametrize("seed", seeds(30))
def test_partitioning_changes_nothing_in_corners(seed):
    rng = random.Random(seed)
    function, arrays = corner_case(seed + 10_000)
    program, captured = stage(lambda *xs: function(list(xs)), [type_of(x) for x in arrays])
    shape = rng.choice(SHAPES)
    mesh = ofx.make_mesh(shape, tuple("xyz"[: len(shape)]))
    results = ofx.shard(function, mesh, ([random_spec(rng, mesh, x.ndim) for x in arrays],))(arrays)
    for got, want in zip(results, program.interpret(*map(np.asarray, captured), *arrays), strict=True):
        assert_identical(np.asarray(got), want)
