"""Decorators that compile functions with numba and cache the machine code.

Compiled code allocates nothing: its callers pass in all arrays. That lets us turn off numba's reference counting
(`_nrt`), whose atomic updates otherwise cost more than the arithmetic of a small gene.
"""

import hashlib
import logging
import math
import time
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Any, cast

import numba
from numba.core import event
from numba.extending import register_jitable

logger = logging.getLogger("umifit")

_NOTICE_INTERVAL_SECONDS = 10.0  # compilations closer together than this share one notice
# With the NumPy error model, a division by zero gives infinity or NaN and does not raise.
_COMPILE_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


def _hash_private_sources() -> str:
    """Hash every module of the private packages, which hold all the code and constants that a kernel can import."""
    digest = hashlib.sha256()
    for path in sorted(Path(str(resources.files("umifit"))).glob("_*/**/*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


_SOURCE_DIGEST = _hash_private_sources()


class _CompilationNotice(event.Listener):
    """A listener that logs one line when kernels start to compile, which numba reports only after a cache miss."""

    _last_end_time = -math.inf

    def on_start(self, compilation: event.Event) -> None:
        """Log the notice if `compilation` is of a kernel, and no other kernel has been compiled recently."""
        if self._is_kernel(compilation) and time.monotonic() - self._last_end_time > _NOTICE_INTERVAL_SECONDS:
            logger.warning("Compiling umifit's kernels. This happens once, on each function's first call.")
            self._last_end_time = time.monotonic()

    def on_end(self, compilation: event.Event) -> None:
        """Record the current time if `compilation` is of a kernel."""
        if self._is_kernel(compilation):
            self._last_end_time = time.monotonic()

    @staticmethod
    def _is_kernel(compilation: event.Event) -> bool:
        """Return whether `compilation` is of a function decorated with :func:`kernel`."""
        return compilation.data["dispatcher"].py_func.__qualname__.endswith(_SOURCE_DIGEST)


event.register("numba:compile", _CompilationNotice())


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` on its first call into serial code that releases the GIL, cached on disk where possible.

    Callers parallelize it with :mod:`umifit._core.utils.threads`. numba's `parallel=True` aborts under Dask's threads
    or in forked workers, depending on its threading layer.
    """
    # numba checks only the kernel's own file for changes, but names the cache's files after `__qualname__`. With the
    # digest there, a change to a helper or a constant in another file is a cache miss too.
    function.__qualname__ += f"_{_SOURCE_DIGEST}"
    try:
        dispatcher = numba.njit(function, cache=True, nogil=True, **_COMPILE_OPTIONS)
    except RuntimeError:  # no cache directory is writable
        dispatcher = numba.njit(function, nogil=True, **_COMPILE_OPTIONS)
    return cast("Function", dispatcher)


def inline_jitable[Function: Callable[..., Any]](function: Function) -> Function:
    """Make `function` callable from kernels, which inline it. It stays plain Python for other callers."""
    return register_jitable(forceinline=True, **_COMPILE_OPTIONS)(function)


def jitable[Function: Callable[..., Any]](function: Function) -> Function:
    """Make `function` callable from kernels, without forcing them to inline it. It stays plain Python for others."""
    return register_jitable(**_COMPILE_OPTIONS)(function)
