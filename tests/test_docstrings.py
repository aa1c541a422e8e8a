"""The examples in docstrings, from which `make reference` builds the API reference."""

import doctest
import importlib
from pathlib import Path

import numpy as np
import pytest

import ofx

PACKAGE = Path(ofx.__file__).parent
MODULES = [
    ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
    for file in sorted(PACKAGE.rglob("*.py"))
    if ">>>" in file.read_text(encoding="utf-8")
]


@pytest.mark.parametrize("name", MODULES)
def test_examples_print_what_they_say(name, tmp_path):
    module = importlib.import_module(name)
    given = {"ofx": ofx, "jnp": ofx.numpy, "lax": ofx.lax, "np": np, "folder": tmp_path}
    failed, tried = doctest.testmod(module, extraglobs=given, optionflags=doctest.NORMALIZE_WHITESPACE)
    assert tried and not failed


# What a newcomer asks `help()` about first.
COMMONEST = {
    "ofx": """jit grad value_and_grad jvp vjp linearize linear_transpose jacfwd jacrev hessian vmap checkpoint
        custom_jvp custom_vjp eval_shape make_jaxpr shard shard_map pmap pipeline pipeline_value_and_grad reshard
        make_mesh set_mesh NamedSharding P device_put""",
    "ofx.lax": "cond switch scan while_loop fori_loop map associative_scan stop_gradient psum",
    "ofx.parallel": "sbp Split Broadcast Partial",
    "ofx.random": "key PRNGKey split fold_in key_data wrap_key_data normal uniform randint",
    "ofx.nn": "relu gelu silu sigmoid softmax log_softmax logsumexp one_hot dot_product_attention mse_loss",
    "ofx.numpy": """array asarray zeros ones full zeros_like ones_like arange linspace eye meshgrid reshape ravel
        transpose moveaxis squeeze expand_dims broadcast_to concatenate stack split tile repeat pad flip roll where take
        take_along_axis diag tril nonzero unique sort argsort sum prod mean var std max min argmax argmin cumsum all
        any dot matmul einsum outer exp log sqrt tanh sin cos abs square maximum minimum clip round isnan allclose""",
}


@pytest.mark.parametrize("name", COMMONEST)
def test_the_commonest_functions_have_an_example(name):
    module = importlib.import_module(name)
    assert [each for each in COMMONEST[name].split() if ">>>" not in getattr(module, each).__doc__] == []
