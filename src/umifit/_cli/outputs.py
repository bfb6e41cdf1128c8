"""Replace the files of an output directory all together or not at all, and never the input."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from .errors import CommandError
from .inputs import is_zarr_store


def check_output_paths(output_directory: Path, output_names: Sequence[str], input_path: Path | None) -> None:
    """Check that writing `output_names` in `output_directory` would change neither the input nor a directory."""
    if output_directory.exists() and not output_directory.is_dir():
        raise CommandError(f"--out {output_directory} is a file. Pass a directory.")
    resolved_directory = output_directory.resolve()
    if input_path is not None and is_zarr_store(input_path):
        ancestors = [resolved_directory, *resolved_directory.parents]
        if any(_is_same_file(ancestor, input_path) for ancestor in ancestors):
            raise CommandError(f"--out {output_directory} is inside the input {input_path}. Pass another --out.")
    for name in output_names:
        output_path = resolved_directory / name
        if input_path is not None and _is_same_file(output_path, input_path):
            raise CommandError(f"The output {output_directory / name} would replace the input. Pass another --out.")
        if output_path.is_dir():
            raise CommandError(f"The output {output_directory / name} is a directory. Pass another --out.")


def _is_same_file(path: Path, other_path: Path) -> bool:
    """Return whether both paths exist and refer to the same file or directory, following links."""
    return path.exists() and other_path.exists() and path.samefile(other_path)


@contextmanager
def stage_outputs(output_directory: Path, output_names: Sequence[str]) -> Iterator[Path]:
    """Yield a temporary directory, whose files replace `output_names` in `output_directory` if the context succeeds.

    A name with no new file is removed, so that no file of an earlier run remains among the new ones.
    """
    directory = output_directory.resolve()
    with ExitStack() as cleanup:
        for ancestor in reversed([directory, *directory.parents]):
            if not ancestor.exists():
                cleanup.callback(_remove_if_empty, ancestor)
        try:
            directory.mkdir(parents=True, exist_ok=True)
            # On the same file system as the outputs, where renaming is atomic.
            staging_directory = Path(
                cleanup.enter_context(tempfile.TemporaryDirectory(prefix=".umifit-", dir=directory))
            )
        except OSError as error:
            raise CommandError(f"Cannot write to {output_directory} ({error.strerror}). Pass another --out.") from error
        yield staging_directory
        _replace_files(staging_directory, directory, output_names)


def _remove_if_empty(directory: Path) -> None:
    """Remove `directory` if it exists and is empty."""
    with suppress(OSError):
        directory.rmdir()


def _replace_files(staging_directory: Path, output_directory: Path, names: Sequence[str]) -> None:
    """Replace the files `names` in `output_directory` with those in `staging_directory`, rolling back on failure.

    A name that is absent from `staging_directory` is removed from `output_directory`.
    """
    backup_directory = staging_directory / "backup"
    backup_directory.mkdir()
    with ExitStack() as rollback:
        for source_directory, target_directory in (
            (output_directory, backup_directory),
            (staging_directory, output_directory),
        ):
            for name in names:
                # Registered first, so that an interrupt between the two statements loses nothing.
                rollback.callback(_move_if_present, target_directory / name, source_directory / name)
                _move_if_present(source_directory / name, target_directory / name)
        rollback.pop_all()


def _move_if_present(source: Path, target: Path) -> None:
    """Rename `source` to `target` if `source` exists, even as a broken symbolic link."""
    if source.exists(follow_symlinks=False):
        source.replace(target)
