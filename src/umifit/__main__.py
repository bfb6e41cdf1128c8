"""The entry point of `python -m umifit`."""

from ._cli import main

if __name__ == "__main__":
    raise SystemExit(main())
