"""Each library's optimizers fit with the other's. It runs under ofx.compat, so in a process of its own."""

import subprocess
import sys

SCRIPT = """
import ofx
ofx.compat.install()
import numpy as np, optax
from ofx import nn, optim

def trained(optimizer, apply):
    model = nn.Linear(3, 2, key=ofx.random.key(0))
    state = optimizer.init(model)
    for x in np.random.default_rng(0).standard_normal((4, 5, 3), np.float32):
        updates, state = optimizer.update(ofx.grad(lambda m: (m(x) ** 2).sum())(model), state, model)
        model = apply(model, updates)
    return model.weight

for name in ("adamw", "lamb"):
    ours, theirs = (getattr(library, name)(0.1, weight_decay=0.2) for library in (optim, optax))
    np.testing.assert_allclose(
        trained(optax.chain(optax.clip_by_global_norm(1.0), optim.accumulate(ours, 2)), optax.apply_updates),
        trained(optim.chain(optim.clip_by_global_norm(1.0), optim.accumulate(theirs, 2)), optim.apply_updates),
        rtol=1e-4,
    )
"""


def test_optimizers_mix_and_agree():
    assert subprocess.run([sys.executable, "-c", SCRIPT]).returncode == 0
