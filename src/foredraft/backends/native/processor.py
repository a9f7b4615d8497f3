"""Chooses the kernels' instruction set, and starts their threads."""

import os

from foredraft.backends.hardware import thread_count
from foredraft.backends.native import _kernels
from foredraft.errors import InputError


def open_processor(threads: int | None = None) -> _kernels.Processor:
    supported = _kernels.supported_isas()
    isa = os.environ.get("FOREDRAFT_ISA", "").strip().lower() or supported[0]
    if isa not in supported:
        raise InputError(f"FOREDRAFT_ISA is {isa!r}, but this CPU runs only {', '.join(supported)}")
    threads = thread_count(threads)
    try:
        return _kernels.Processor(isa, threads)
    except RuntimeError as error:
        raise InputError(f"cannot start {threads} threads ({error}); ask for fewer") from None
