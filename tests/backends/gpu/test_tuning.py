import numpy as np

import ofx
import ofx.numpy as jnp
from ofx.backends.gpu.runtime import tuning
from ofx.compiler.planning.plan import Launch
from tests.backends.gpu.test_schedules import on_a_gpu
from tests.compiler.interpreted import plan_of, target_for
from tests.compiler.tile_programs import BF16, generate_products


def layer(x, w):
    y = jnp.maximum(jnp.dot(x, w, preferred_element_type=np.float32), 0)
    return y, (y - y.max(1, keepdims=True)).sum(1)


def test_long_kernels_have_candidates_of_which_the_models_choice_is_the_first():
    plan = plan_of(layer, ofx.ShapeDtypeStruct((9000, 700), BF16), ofx.ShapeDtypeStruct((700, 3000), BF16))
    launches = [step for step in plan.steps if isinstance(step, Launch)]
    for launch in launches:
        options = tuning.candidates(launch, target_for("sm_90").machine)
        assert options[0] == launch
    assert len(set(options)) == 6


@on_a_gpu
def test_tuning_changes_no_exact_result_and_times_each_kernel_once(monkeypatch, tmp_path):
    generate_products(monkeypatch.setattr, staged=True)
    monkeypatch.setattr(tuning, "_LONG_SECONDS", 0)
    monkeypatch.setenv("OFX_CACHE_DIR", str(tmp_path))
    timed, quickest = [], tuning._quickest
    monkeypatch.setattr(tuning, "_quickest", lambda *given: timed.append(quickest(*given)) or len(given[0]) - 1)
    rng = np.random.default_rng(0)
    x, w = rng.integers(-2, 3, (150, 72)).astype(BF16), rng.integers(-2, 3, (72, 200)).astype(BF16)
    want = ofx.jit(layer)(x, w)
    assert not timed
    ofx.config.update("autotune", True)
    try:
        got, count = ofx.jit(layer)(x, w), len(timed)
        ofx.jit(lambda x, w: layer(x, w)[::-1])(x, w)
    finally:
        ofx.config.update("autotune", False)
    assert len(timed) == count == 2
    for one, other in zip(got, want, strict=True):
        np.testing.assert_array_equal(one, other)
