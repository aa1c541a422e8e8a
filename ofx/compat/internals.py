"""The few names outside JAX's everyday API that its libraries need to be real."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

import ofx
from ofx.compat import jaxprs, primitives
from ofx.core import tree
from ofx.core.tracing.array import Array, StoredArray
from ofx.core.tracing.primitive import Tracer, current_trace
from ofx.transforms.arguments import ShapeDtypeStruct

VERSION = (0, 10, 2)


class _AnyShape(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, ShapeDtypeStruct)


class ShapedArray(metaclass=_AnyShape):
    """What `typeof` returns."""

    def __new__(cls, shape: Any, dtype: Any, weak_type: bool = False, sharding: Any = None, **_: Any) -> Any:
        return ShapeDtypeStruct(shape, dtype, sharding=sharding, weak_type=weak_type)


class Format:
    """A sharding with an order in memory. ofx chooses that order itself, which leaves the sharding."""

    def __new__(cls, layout: Any = None, sharding: Any = None) -> Any:
        if layout is not None:
            raise NotImplementedError("ofx chooses the order of elements in memory, so a Format takes no layout.")
        return sharding


def _on_one_device(device: Any, *, memory_kind: str | None = None) -> Any:
    return ofx.sharding.SingleDeviceSharding(device)


def get_opaque_trace_state(convention: str | None = None) -> Any:
    """Equal between two calls within one transformation. Flax forbids changing a variable from another."""
    return weakref.ref(current_trace())


def _unchanged(function: Any, *_: Any, **__: Any) -> Any:
    return function


def _nothing(*_: Any, **__: Any) -> None:
    """For hints to JAX that change no result."""


def _pure_callback(callback: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Equinox knows its own errors by how JAX words those of a callback."""

    @functools.wraps(callback)
    def reworded(*args: Any, **kwargs: Any) -> Any:
        try:
            return callback(*args, **kwargs)
        except Exception as error:
            raise ofx.errors.JaxRuntimeError(f"{type(error).__name__}: {error}") from error

    return ofx.pure_callback(reworded, *args, **kwargs)


def _no_check(new_val: bool = True) -> Any:
    """For JAX's optional checks, which change no result."""
    return contextlib.nullcontext()


def _annotation(name: str, **_: Any) -> Any:
    """A label for JAX's profiler, which is never running."""
    return ofx.named_scope(name)


def get_backend(platform: str | None = None) -> Any:
    devices = ofx.devices(platform)
    names = {"platform": devices[0].platform, "platform_version": f"ofx {ofx.__version__}", "runtime_type": "ofx"}
    return SimpleNamespace(**names, devices=lambda: devices, device_count=lambda: len(devices))


def _shard_map(f: Any, mesh: Any, in_specs: Any, out_specs: Any, check_rep: bool = True) -> Any:
    return ofx.shard_map(f, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=check_rep)


def _create_device_mesh(mesh_shape: Sequence[int], devices: Any = None, **_: Any) -> np.ndarray:
    return np.array(ofx.devices() if devices is None else devices, object).reshape(mesh_shape)


class _Config:
    """`ofx.config`, which also takes the options that only tune XLA or its reports."""

    _HINTS = (
        "check_tracer_leaks", "compilation_cache", "debug_key_reuse", "enable_checks", "logging", "persistent_cache",
        "traceback",
    )  # fmt: skip
    _FIXED = (
        ("jax_threefry_partitionable", True),
        ("jax_default_prng_impl", "threefry2x32"),
        ("jax_debug_infs", False),
    )

    def update(self, name: str, value: Any) -> None:
        if name == "jax_check_static_indices":
            name, value = "clamp_python_indices", not value
        if not any(hint in name for hint in self._HINTS) and (name, value) not in self._FIXED:
            ofx.config.update(name, value)

    def __getattr__(self, name: str) -> Any:
        fixed = dict(self._FIXED)
        return fixed[name] if name in fixed else getattr(ofx.config, "enable_x64" if name == "x64_enabled" else name)

    parse_flags_with_absl = config_with_absl = staticmethod(_nothing)


_VERSION = {"__version__": ".".join(map(str, VERSION)), "__version_info__": VERSION}
_CORE = {
    "AbstractValue": ShapedArray,
    "ClosedJaxpr": jaxprs.ClosedJaxpr,
    "Primitive": primitives.Primitive,
    "ShapedArray": ShapedArray,
    "Tracer": Tracer,
    "ensure_compile_time_eval": ofx.ensure_compile_time_eval,
    "eval_jaxpr": jaxprs.eval_jaxpr,
    "find_top_trace": lambda _: SimpleNamespace(main=current_trace()),
    "get_aval": ofx.typeof,
    "get_opaque_trace_state": get_opaque_trace_state,
    "raise_to_shaped": _unchanged,
    "is_concrete": lambda x: isinstance(x, StoredArray) or not isinstance(x, Array),
}
_EVENTS = ("record_event", "record_event_duration_secs", "record_event_time_span", "record_scalar")
_TRACEBACKS = {
    "_exclude_paths": [],
    "api_boundary": _unchanged,
    "include_frame": lambda frame: True,
    "register_exclusion": _nothing,
}

# By module, the names that it has beyond those of ofx's own.
MODULES: dict[str, dict[str, Any]] = {
    "jax": {
        **_VERSION,
        **dict.fromkeys(("check_tracer_leaks", "checking_leaks", "debug_key_reuse", "enable_checks"), _no_check),
        "config": _Config(),
        "make_jaxpr": jaxprs.make_jaxpr,
        "pure_callback": _pure_callback,
    },
    "jax._src.core": _CORE,
    "jax._src.dispatch": {"wait_for_tokens": ofx.effects_barrier},
    "jax._src.distributed": {"global_state": SimpleNamespace(client=None, process_id=0, num_processes=1)},
    "jax._src.dtypes": {"TypePromotionError": ofx.dtypes.TypePromotionError, "finfo": ofx.dtypes.finfo},
    "jax._src.flatten_util": {"ravel_pytree": ofx.flatten_util.ravel_pytree},
    "jax._src.traceback_util": _TRACEBACKS,
    "jax._src.tree_util": {"_registry": tree.registry, "flatten_one_level": ofx.tree_util.flatten_one_level},
    "jax.api_util": {
        "debug_info": _nothing,
        "flatten_fun": jaxprs.flatten_fun,
        "flatten_fun_nokwargs": jaxprs.flatten_fun_nokwargs,
    },
    "jax.core": _CORE,
    "jax.experimental": {"enable_x64": ofx.enable_x64, "io_callback": ofx.io_callback},
    "jax.experimental.layout": {"Format": Format},
    "jax.experimental.mesh_utils": {"create_device_mesh": _create_device_mesh},
    "jax.experimental.pjit": {"pjit": ofx.jit},
    "jax.experimental.shard_map": {"shard_map": _shard_map},
    "jax.extend.backend": {"get_backend": get_backend},
    "jax.extend.core": _CORE,
    "jax.extend.linear_util": {"wrap_init": _unchanged},
    "jax.extend.source_info_util": {"register_exclusion": _nothing},
    "jax.interpreters.ad": primitives.AD,
    "jax.interpreters.batching": primitives.BATCHING,
    "jax.interpreters.mlir": {"lower_fun": _nothing, "register_lowering": _nothing},
    "jax.interpreters.partial_eval": {
        "PartialVal": jaxprs.PartialVal,
        "dce_jaxpr": jaxprs.dce_jaxpr,
        "trace_to_jaxpr_dynamic": jaxprs.trace_to_jaxpr_dynamic,
        "trace_to_jaxpr_nounits": jaxprs.trace_to_jaxpr_nounits,
    },
    "jax.monitoring": dict.fromkeys(_EVENTS, _nothing),
    "jax.profiler": {
        "StepTraceAnnotation": _annotation,
        "TraceAnnotation": _annotation,
        "annotate_function": _unchanged,
    },
    "jax.sharding": {"make_single_device_sharding": _on_one_device},
    "jax.version": _VERSION,
    "jaxlib": {**_VERSION, "version": SimpleNamespace(**_VERSION)},
}

# Public names that ofx lacks, and that libraries mention as they are imported.
ABSENT = {
    "jax.Ref",
    "jax.custom_derivatives.custom_jvp_call_p",
    "jax.lax.stop_gradient_p",
    "jax.new_ref",
    "jax.stages.CompilerOptions",
}
