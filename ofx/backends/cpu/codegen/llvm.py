"""LLVM for this machine: what the processor can do, IR text to object code, and object code to addresses."""

import ctypes
import ctypes.util
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

from llvmlite import binding
from llvmlite.binding import ffi

from ofx.core.runtime.threads import free_after_fork

# Helpers such as __truncsfbf2, which LLVM may call and a Python process may lack.
_COMPILER_HELPER = re.compile(rb"(?<=\0)_?(__[a-z]+[sdthbx][fi][0-9]?)(?=\0)")
_defined: dict[str, int | None] = {}
# Code generators that no thread is using. A new one takes as long to set up as a small kernel does to compile.
_idle_machines: dict["Host", list[Any]] = {}
free_after_fork(ffi.lib._lock._lock)


@dataclass(frozen=True)
class Host:
    """The processor that code is generated for."""

    triple: str
    cpu: str
    features: frozenset[str]
    feature_text: str

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def is_zen(self) -> bool:
        return self.cpu.startswith("znver")

    @property
    def vector_bytes(self) -> int:
        return 64 if "avx512bw" in self.features else 32 if "avx2" in self.features else 16

    @property
    def vector_registers(self) -> int:
        return 32 if self.is_arm or "avx512bw" in self.features else 16

    @property
    def has_fma(self) -> bool:
        return self.is_arm or "fma" in self.features

    @property
    def converts_halves(self) -> bool:
        return self.is_arm or "f16c" in self.features

    @property
    def name(self) -> str:
        return f"{self.triple} {self.cpu} {self.feature_text} LLVM {binding.llvm_version_info}"


@cache
def host() -> Host:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    try:
        text = binding.get_host_cpu_features().flatten()
    except RuntimeError:  # Some systems do not tell, and then the processor's name implies them.
        text = ""
    features = frozenset(feature[1:] for feature in text.split(",") if feature.startswith("+"))
    return Host(binding.get_process_triple(), binding.get_host_cpu_name(), features, text)


def _new_machine(processor: Host) -> Any:
    target = binding.Target.from_triple(processor.triple)
    return target.create_target_machine(processor.cpu, processor.feature_text, opt=2, reloc="pic", codemodel="small")


def compile_module(source: str) -> bytes:
    """Object code for IR text, whose functions take the attributes `#0`. Only code generation runs.

    Several threads can be in here at once.
    """
    processor = host()
    header = f'target triple = "{processor.triple}"\nattributes #0 = {{ nounwind }}\n'
    idle = _idle_machines.setdefault(processor, [])
    try:
        machine = idle.pop()
    except IndexError:
        machine = _new_machine(processor)
    with binding.create_context() as context, binding.parse_assembly(header + source, context) as module:
        code = _emit_object(machine, module)
    idle.append(machine)
    if missing := [name for name in map(bytes.decode, _COMPILER_HELPER.findall(code)) if not hasattr(libc(), name)]:
        raise RuntimeError(f"The generated code calls {', '.join(missing)}, which this system does not provide.")
    return code


def _emit_object(machine: Any, module: Any) -> bytes:
    """`machine.emit_object` without llvmlite's global lock, which a private context and machine do not need."""
    unlocked = getattr(ffi.lib.LLVMPY_TargetMachineEmitToMemory, "_cfn", None)
    if unlocked is None:
        return machine.emit_object(module)
    with ffi.OutputString() as error:
        if not (buffer := unlocked(machine, module, 1, error)):
            raise RuntimeError(str(error))
    try:
        return ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)


@cache
def libc() -> ctypes.CDLL:
    """The symbols of this process, with those of the C math library among them."""
    process = ctypes.CDLL(None)
    if not hasattr(process, "erfcf"):
        ctypes.CDLL(ctypes.util.find_library("m"), ctypes.RTLD_GLOBAL)
    return process


def define(symbol: str, function: Any) -> None:
    """Lets generated code call a ctypes `function`."""
    _defined[symbol] = ctypes.cast(function, ctypes.c_void_p).value


class Library:
    """Object code in executable memory, which lasts as long as this does, or for ever if `permanent`."""

    def __init__(self, objects: Iterable[bytes], functions: Collection[str], *, permanent: bool = False) -> None:
        libc()
        host()  # This initialises LLVM.
        builder = binding.JITLibraryBuilder().add_current_process()
        for code in objects:
            builder.add_object_img(code)
        for symbol, address in _defined.copy().items():
            builder.import_symbol(symbol, address)
        for name in functions:
            builder.export_symbol(name)
        # JITLink maps an object's code and constants together. The other linkers map them apart, and abort the
        # process if they land over 2 GiB from each other. A shared linker would keep 10 KB of every library.
        with binding.create_lljit_compiler(use_jit_link=True) as linker:
            self._linked = builder.link(linker, "ofx")  # This keeps the linker alive.
        self.addresses: dict[str, int] = {name: self._linked[name] for name in functions}
        if permanent:
            self._linked.detach()
