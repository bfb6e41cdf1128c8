"""A check of the available memory, made before an expensive computation starts."""

import psutil


def require_memory(n_bytes: int, description: str, hint: str) -> None:
    """Raise a MemoryError unless `n_bytes` are available.

    The message starts with `description`, a noun phrase for what needs the memory, and ends with the sentence `hint`.
    """
    available_bytes = psutil.virtual_memory().available
    if n_bytes > available_bytes:
        raise MemoryError(
            f"{description} would need {n_bytes / 1e9:,.1f} GB, but {available_bytes / 1e9:,.1f} GB are free. {hint}"
        )
