"""hipSOLVER's cuSOLVER-compatible interface, as in releases that have no `Xgeev`."""

import ctypes
from types import SimpleNamespace

from rocm.bindings import hipsolver

from tests.emulator import card, factorizations
from tests.emulator.declarations import define, define_typed, write

handles = card.Handles("hipSOLVER handle", 1)
_FUNCTIONS = {
    "potrf": factorizations.potrf,
    "getrf": factorizations.getrf,
    "geqrf": factorizations.geqrf,
    "gesvd": factorizations.gesvd,
    "gesvdjBatched": factorizations.gesvd,
    **dict.fromkeys(("syevd", "heevd"), factorizations.syev),
}


def _create(a):
    write(a.handle, handles.add(SimpleNamespace(ordinal=card.current(), stream=0)))


def _set_mode(a):
    handles[a.handle].mode = hipsolver.hipsolverDeterministicMode_t(a.mode)


define(globals(), "hipsolverDnCreate", _create)
define(globals(), "hipsolverDnSetStream", lambda a: setattr(handles[a.handle], "stream", a.streamId))
define(globals(), "hipsolverDnSetDeterministicMode", _set_mode)
define(globals(), "hipsolverDnCreateGesvdjInfo", lambda a: write(a.info, 1))
define_typed(globals(), "hipsolverDn{}potrfBatched", factorizations.potrf, handles)
for _name, _body in _FUNCTIONS.items():
    _letters = {"sy": "SD", "he": "CZ"}.get(_name[:2], "SDCZ")
    define_typed(globals(), "hipsolverDn{}" + _name, _body, handles, _letters)
    for _letter in _letters:
        _query = f"hipsolverDn{_letter}{_name}_bufferSize"
        define(globals(), _query, lambda a: write(a.lwork, factorizations.WORK, ctypes.c_int))
