"""Rewrites AMD's LLVM IR for the host, with a call to `touch` before each access to memory.

Each kernel gains an entry `name.entry`, which unpacks the arguments from where the code object says they are.
"""

import re
from typing import NamedTuple

from tests.emulator.matrices import FLUSHED_HALF, FNUZ, HALF, INSTRUCTIONS

_READ, _WRITE, _ATOMIC = range(3)
_PRIVATE = 5
_GAP = 256
# The formats that a card takes in its own way.
_QUIRKS = {"gfx90a": {HALF: FLUSHED_HALF}, "gfx942": FNUZ}
_NAME = r'@(?:[\w.$]+|"[^"]*")'
_DROPPED_LINE = re.compile(
    r"target |source_filename|attributes |!|;|\$|@llvm\.compiler\.used|.*@llvm\.(lifetime|experimental\.noalias)"
)
_DROPPED_WORDS = re.compile(
    r", ![\w.]+ !\d+| ![\w.]+ !\d+| #\d+|,? addrspace\(\d+\)| syncscope\(\"[^\"]*\"\)| comdat(\([^)]*\))?"
    r"|\b(?:amdgpu_kernel|protected|hidden|tail|inreg) | immarg\b"
)
_ACCESS = re.compile(r"\s*(?:%\S+ = )?(load|store|atomicrmw|cmpxchg) (?:(?:atomic|volatile|weak) )*(.*)")
_BULK = re.compile(r".*call void @llvm\.mem(?:cpy|move|set)\.[\w.]+\((.*)\)")
_SHARED = re.compile(rf"({_NAME}) = .*addrspace\(3\) global (.*?)(?: undef| poison)?, align \d+")


class Unsupported(Exception):
    """The code uses an instruction that the emulator lacks."""


class Translation(NamedTuple):
    text: str
    # For each kernel, the start and size of each shared variable that it can reach.
    variables: dict[str, list[tuple[int, int]]]


def translate(module, kernels, shared_address, dynamic_bytes, size_of, has_symbol):
    """`kernels` is the code object's metadata by name. Dynamic shared memory starts at `shared_address`."""
    places, lines, end = {}, [], dynamic_bytes
    quirks = next((formats for card, formats in _QUIRKS.items() if f'"target-cpu"="{card}"' in module), {})
    for line in _without_unused_functions(module, kernels).splitlines():
        if variable := _SHARED.match(line):
            size = 0 if " external " in line else size_of(variable[2])
            start = end + _GAP - end % -_GAP if size else 0
            places[variable[1]], end = (start, size), max(end, start + size)
        elif line.startswith("declare") and "@llvm.amdgcn." in line:
            lines += _instruction(line, has_symbol, quirks)
        elif not _DROPPED_LINE.match(line):
            lines += [*_checks(line), line]
    text = _DROPPED_WORDS.sub("", "\n".join(lines)).replace("addrspacecast", "bitcast")
    text = re.sub(r"@llvm\.(amdgcn\.[\w.]+)", lambda name: "@" + name[1].replace(".", "_"), text)

    functions = {found[1]: found[0] for found in re.finditer(r"^define [^@]*@([^(]+)\(.*?^}", text, re.M | re.S)}
    helpers = "".join(body for name, body in functions.items() if name not in kernels)
    variables = {
        name: [places[found] for found in set(re.findall(_NAME, functions[name] + helpers)) if found in places]
        for name in kernels
    }
    addresses = {name: f"inttoptr (i64 {shared_address + start} to ptr)" for name, (start, _) in places.items()}
    text = re.sub(_NAME, lambda name: addresses.get(name[0], name[0]), text)
    entries = [_entry(name, functions[name], kernel[".args"]) for name, kernel in kernels.items()]
    declarations = "declare void @touch(ptr, i64, i32)", "declare void @multiply_tile(ptr, ptr, ptr, ptr, i32)"
    return Translation("\n".join([text, *entries, *declarations]), variables)


def _without_unused_functions(module, kernels):
    """hiprtc's own header defines `assert` and the like, whose instructions are not emulated."""
    function = re.compile(rf"^declare [^@]*({_NAME})[^\n]*|^define [^@]*({_NAME}).*?^}}", re.M | re.S)
    bodies = {found[1] or found[2]: found[0] for found in function.finditer(module)}
    used, pending = set(), {f"@{name}" for name in kernels}
    while pending:
        used.add(name := pending.pop())
        pending |= set(re.findall(_NAME, bodies.get(name, ""))) - used
    return function.sub(lambda found: found[0] * ((found[1] or found[2]) in used), module)


def _split(text):
    """The parts of `text` between commas that are not inside brackets."""
    parts, depth = [], 0
    for piece in text.split(","):
        parts.append(f"{parts.pop()},{piece}" if depth else piece.strip())
        depth += sum(map(piece.count, "([{<")) - sum(map(piece.count, ")]}>"))
    return parts


def _type(operand):
    return re.match(r"<[^>]*>|\[.*\]|\{.*\}|\S+", operand)[0]


def _checks(line):
    if access := _ACCESS.match(line):
        operation, parts = access[1], _split(access[2])
        if operation in ("load", "store"):
            pointer, value, use = parts[1], parts[0], _READ if operation == "load" else _WRITE
        else:
            pointer, value, use = parts[0][parts[0].index("ptr") :], parts[1], _ATOMIC
        if "atomic " in line:
            pointer, use = (
                re.sub(r"( syncscope\S+)? (unordered|monotonic|acquire|release|seq_cst)$", "", pointer),
                _ATOMIC,
            )
        size = f"i64 ptrtoint (ptr getelementptr ({_type(value)}, ptr null, i32 1) to i64)"
        if vector := re.match(r"<(\d+) x (\w+)>", value):
            size = size.replace(vector[0], f"[{vector[1]} x {vector[2]}]")
        return _touch(pointer, size, use, int(re.search(r"align (\d+)", line)[1]))
    if bulk := _BULK.match(line):
        to, source, size, _ = _split(bulk[1])
        size = "i64 " + size.split()[-1]
        return _touch(to, size, _WRITE, 1) + (_touch(source, size, _READ, 1) if source.startswith("ptr") else [])
    return []


def _touch(pointer, size, use, alignment):
    space = int(re.match(r"ptr(?: addrspace\((\d+)\))?", pointer)[1] or 0)
    return [f"  call void @touch({pointer}, {size}, i32 {alignment << 8 | space << 4 | use})"] * (space != _PRIVATE)


def _instruction(declaration, has_symbol, quirks):
    name, parameters = re.search(r"@llvm\.amdgcn\.([\w.]+)\((.*)\)", declaration).groups()
    if name not in INSTRUCTIONS:
        if not has_symbol("amdgcn_" + name.replace(".", "_")):
            raise Unsupported(f"llvm.amdgcn.{name} is not emulated: add it to instructions.c or matrices.py")
        return [declaration]
    layout, *formats = INSTRUCTIONS[name]
    formats = [quirks.get(format, format) for format in (formats[0], formats[-1])]
    words, kinds = layout.words(formats), list(map(_type, _split(parameters)))
    modifiers = ["%m = or i32 %p3, %p4", "%modifiers = or i32 %m, %p5"] if kinds[3:] else ["%modifiers = or i32 0, 0"]
    a, b, c = 0, 1, 2
    if kinds[0] == "i1":  # Each operand follows a flag that says that it is signed, and the last asks for clamping.
        a, b, c = 1, 3, 4
        modifiers = [
            "%s = and i1 %p0, %p2",
            "%u = xor i1 %s, 1",
            "%m = or i1 %u, %p5",
            "%modifiers = zext i1 %m to i32",
        ]
    return [
        f"@tile.{name} = internal constant [{len(words)} x i32] [{', '.join(f'i32 {word}' for word in words)}]",
        f"define internal {kinds[c]} @llvm.amdgcn.{name}({', '.join(f'{t} %p{at}' for at, t in enumerate(kinds))}) {{",
        *[f"%at{at} = alloca {kinds[at]}\nstore {kinds[at]} %p{at}, ptr %at{at}" for at in (a, b, c)],
        *modifiers,
        f"call void @multiply_tile(ptr @tile.{name}, ptr %at{a}, ptr %at{b}, ptr %at{c}, i32 %modifiers)",
        f"%sums = load {kinds[c]}, ptr %at{c}",
        f"ret {kinds[c]} %sums",
        "}",
    ]


def _entry(name, function, arguments):
    parameters = _split(re.search(rf"@{name}\((.*)\)", function)[1])
    lines, passed = [f"define void @{name}.entry(ptr %arguments) {{"], []
    for at, (parameter, argument) in enumerate(zip(filter(None, parameters), arguments)):
        lines.append(f"%at{at} = getelementptr i8, ptr %arguments, i64 {argument['.offset']}")
        if reference := re.search(r"byref\(.*?\)", parameter):
            passed.append(f"ptr {reference[0]} %at{at}")
        else:
            lines.append(f"%value{at} = load {_type(parameter)}, ptr %at{at}, align 1")
            passed.append(f"{_type(parameter)} %value{at}")
    return "\n".join([*lines, f"call void @{name}({', '.join(passed)})", "ret void", "}"])
