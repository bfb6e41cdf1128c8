"""The `umifit` command. It fits and plots through the package's public API."""

from .dispatch import main

__all__ = ["main"]
