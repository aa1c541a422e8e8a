"""The options, and the `with` blocks that set one for a thread."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from operator import attrgetter
from types import MappingProxyType
from typing import Any

_GUARDS = tuple(f"transfer_guard_{way}" for way in ("host_to_device", "device_to_device", "device_to_host"))
_CHOICES = {
    **dict.fromkeys(_GUARDS, ("allow", "log", "disallow", "log_explicit", "disallow_explicit")),
    "compat_x64_dtypes": ("allow", "warn", "error"),
    "default_prng_impl": ("threefry2x32", "rbg", "unsafe_rbg"),
    "numpy_dtype_promotion": ("standard", "strict"),
    "numpy_rank_promotion": ("allow", "warn", "raise"),
}
_ONLY_REPORTING = {"log_compiles", "explain_cache_misses", "no_tracing", *_GUARDS}
# JAX's options that choose the devices, and the variables that do so here.
_VARIABLES = {"platforms": "OFX_BACKEND", "platform_name": "OFX_BACKEND", "num_cpu_devices": "OFX_CPU_DEVICES"}


def _choose_devices(name: str, variable: str, value: Any) -> None:
    from ofx.core.runtime import devices

    text = str(value or "").partition(",")[0]
    text = devices.devices("gpu")[0].backend.name if text == "gpu" else text
    if text and os.environ.get(variable) != text:
        if devices.host.cache_info().currsize or devices.preferred_backend.cache_info().currsize:
            raise RuntimeError(f"{name} must be set before the first array is made, or else as {variable}={text}.")
        os.environ[variable] = text


def _flag(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes", "on")


class Config(threading.local):
    """The options, under JAX's names with or without the `jax_` prefix.

    `update` sets one for the process, as an attribute of this class. A `with` block hides those behind its own
    thread's copies, so reading an option costs no more than any attribute.

    >>> ofx.config.update("jax_enable_x64", False)
    """

    enable_x64 = _flag("OFX_ENABLE_X64") or _flag("JAX_ENABLE_X64")
    disable_jit = _flag("OFX_DISABLE_JIT")
    default_matmul_precision = (
        os.environ.get("OFX_DEFAULT_MATMUL_PRECISION") or os.environ.get("JAX_DEFAULT_MATMUL_PRECISION") or None
    )
    default_prng_impl = os.environ.get("JAX_DEFAULT_PRNG_IMPL") or "threefry2x32"
    # The switches of docs/debugging.md.
    debug_nans = _flag("OFX_DEBUG_NANS") or _flag("JAX_DEBUG_NANS")
    debug_infs = _flag("OFX_DEBUG_INFS") or _flag("JAX_DEBUG_INFS")
    debug_indices = _flag("OFX_DEBUG_INDICES")
    debug_compiler = _flag("OFX_DEBUG_COMPILER")
    deterministic = _flag("OFX_DETERMINISTIC")
    # Time the best few schedules of each long kernel on a GPU, and do not just trust their estimates.
    autotune = _flag("OFX_AUTOTUNE")
    no_tracing = False
    no_execution = False
    transfer_guard_host_to_device = transfer_guard_device_to_device = transfer_guard_device_to_host = "allow"
    # Log each compilation, or each after a function's first, with its reason.
    log_compiles = False
    explain_cache_misses = False
    # Treat a Python index that is out of range as JAX does, like a traced one, instead of raising IndexError.
    clamp_python_indices = False
    # Drop the high bits of a 64-bit NumPy integer that becomes 32-bit, as JAX does, instead of raising OverflowError.
    wrap_wide_integers = False
    # JAX's `explicit_x64_dtypes`: what `ofx.compat` does with a 64-bit dtype that is named while x64 is off.
    compat_x64_dtypes = "warn"
    numpy_dtype_promotion = "standard"
    numpy_rank_promotion = "allow"
    _options = tuple(name for name in list(vars()) if not name.startswith("_"))

    # All the options as one value: whatever caches a trace includes it in its key.
    state: tuple[Any, ...]
    # Whether calls must leave their quick path, to be checked or refused.
    checks_calls: bool
    guards_transfers: bool
    _overrides: Mapping[str, Any] = MappingProxyType({})

    def update(self, name: str, value: Any) -> None:
        if (variable := _VARIABLES.get(name.removeprefix("jax_"))) is not None:
            return _choose_devices(name, variable, value)
        if name.removeprefix("jax_") == "transfer_guard":
            for guard in _GUARDS:
                self.update(guard, value)
            return None
        option = self._checked(name, value)
        setattr(Config, option, value)
        _summarize(Config)
        self._override({**self._overrides, option: value} if option in self._overrides else self._overrides)

    def __setattr__(self, name: str, value: Any) -> None:
        # Compiled functions would not notice, since `state` would stay as it was.
        if name in self._options:
            raise AttributeError(f"An option is set with ofx.config.update({name!r}, {value!r}).")
        super().__setattr__(name, value)

    def read(self, name: str) -> Any:
        return getattr(self, self._option(name))

    @property
    def values(self) -> dict[str, Any]:
        return {option: getattr(self, option) for option in self._options}

    def _override(self, overrides: Mapping[str, Any]) -> None:
        vars(self).clear()
        if overrides:
            # Copying the others too keeps `state` true, whatever other threads update.
            vars(self).update(self.values, **overrides, _overrides=overrides)
            _summarize(self)

    def _option(self, name: str) -> str:
        option = name.removeprefix("jax_").removeprefix("ofx_")
        if option not in self._options:
            raise AttributeError(f"Unrecognized config option {name!r}; the options are {', '.join(self._options)}.")
        return option

    def _checked(self, name: str, value: Any) -> str:
        option = self._option(name)
        if value not in _CHOICES.get(option, [value]):
            raise ValueError(f"{name} is one of {_CHOICES[option]}, not {value!r}.")
        return option


def _summarize(holder: Any) -> None:
    holder.state = tuple(getattr(holder, option) for option in Config._options if option not in _ONLY_REPORTING)
    holder.checks_calls = holder.debug_nans or holder.debug_infs or holder.debug_compiler or holder.no_execution
    holder.guards_transfers = any(getattr(holder, guard) != "allow" for guard in _GUARDS)


_summarize(Config)
for _name in Config._options:
    setattr(Config, f"jax_{_name}", property(attrgetter(_name)))
config = Config()


def _scope(option: str) -> Callable[..., Any]:
    @contextmanager
    def scope(new_val: Any = True) -> Iterator[None]:
        previous = config._overrides
        config._override({**previous, config._checked(option, new_val): new_val})
        try:
            yield
        finally:
            config._override(previous)

    scope.__name__ = scope.__qualname__ = option
    scope.__doc__ = f"Sets `config.{option}` in this thread, for the length of a `with` block."
    return scope


enable_x64 = _scope("enable_x64")
default_matmul_precision = _scope("default_matmul_precision")
default_prng_impl = _scope("default_prng_impl")
debug_nans = _scope("debug_nans")
debug_infs = _scope("debug_infs")
debug_indices = _scope("debug_indices")
debug_compiler = _scope("debug_compiler")
deterministic = _scope("deterministic")
log_compiles = _scope("log_compiles")
explain_cache_misses = _scope("explain_cache_misses")
numpy_dtype_promotion = _scope("numpy_dtype_promotion")
numpy_rank_promotion = _scope("numpy_rank_promotion")
no_tracing = _scope("no_tracing")
no_execution = _scope("no_execution")
transfer_guard_host_to_device, transfer_guard_device_to_device, transfer_guard_device_to_host = map(_scope, _GUARDS)


@contextmanager
def transfer_guard(new_val: str) -> Iterator[None]:
    """Guards transfers in all three directions, in this thread, for the length of a `with` block.

    "log" and "disallow" concern implicit transfers, and "log_explicit" and "disallow_explicit" also those of
    `device_put`, `device_get` and `jnp.asarray`.

    >>> with ofx.transfer_guard("disallow"):
    ...     y = ofx.jit(jnp.negative)(ofx.device_put(np.ones(2)))
    """
    with (
        transfer_guard_host_to_device(new_val),
        transfer_guard_device_to_device(new_val),
        transfer_guard_device_to_host(new_val),
    ):
        yield


def disable_jit(disable: bool = True) -> Any:
    """Runs jitted functions and control flow as plain Python, for the length of a `with` block."""
    return _scope("disable_jit")(disable)
