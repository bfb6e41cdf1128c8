"""Choose the reader of an input by its suffix, or by the files in its directory."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import anndata
import h5py
import zarr
from anndata import AnnData

from umifit import datasets

from .errors import CommandError, format_names
from .store_reader import read_store
from .table_reader import Orientation, read_table

_SEPARATORS = {".csv": ",", ".tsv": "\t", ".csv.gz": ",", ".tsv.gz": "\t"}
_SUFFIXES = (".h5ad", ".h5", ".zarr", *_SEPARATORS)
_FORMATS = "an .h5ad file, a Zarr store, a 10x .h5 file, a 10x matrix directory, or a .csv or .tsv table (or .gz)"


def get_dataset_name(path: Path | None) -> str:
    """Return the name of the input without its format's suffix."""
    if path is None:
        return "pbmc700"
    name = Path(os.path.normpath(path.absolute())).name  # also for "." and "..", and without following a symlink
    return name[: len(name) - len(_get_suffix(name))]


def is_zarr_store(path: Path) -> bool:
    """Return whether `path` is the directory of a Zarr group, in format 2 or 3."""
    return (path / "zarr.json").is_file() or (path / ".zgroup").is_file()


@contextmanager
def open_input(path: Path | None, rows: Orientation | None) -> Iterator[AnnData]:
    """Open `path` read-only, or the example data. Matrices of h5ad and Zarr inputs are valid until the context ends."""
    if path is not None and not path.exists():
        raise CommandError(f"{path} does not exist. Pass {_FORMATS}.")
    is_table = path is not None and path.is_file() and _get_suffix(path.name) in _SEPARATORS
    if is_table and rows is None:
        raise CommandError(f"State what the rows of {path} are: pass --rows cells or --rows genes.")
    if rows is not None and not is_table:
        raise CommandError("--rows applies only to .csv and .tsv tables; other formats state their axes. Omit it.")

    with ExitStack() as open_files:
        try:
            adata = datasets.pbmc700() if path is None else _read_path(path, rows, open_files)
        except CommandError, MemoryError:
            raise
        except Exception as error:  # the readers raise many types on a damaged file, plain Exception included
            raise CommandError(
                f"Cannot read {path} ({type(error).__name__}: {error}). Check that it is readable and complete, and "
                f"that it is {_FORMATS}."
            ) from error
        if 0 in adata.shape:
            raise CommandError(f"{path} has {adata.n_obs:,} cells and {adata.n_vars:,} genes. Pass a non-empty matrix.")
        yield adata


def _get_suffix(name: str) -> str:
    """Return the supported format suffix that ends the file name `name`, in lowercase, or "" if none does."""
    return next((suffix for suffix in _SUFFIXES if name.lower().endswith(suffix)), "")


def _read_path(path: Path, rows: Orientation | None, open_files: ExitStack) -> AnnData:
    """Read `path` with the reader of its format, and register any file that must stay open in `open_files`.

    `rows` is the orientation of a table, and None for all other formats.
    """
    suffix = _get_suffix(path.name)
    if rows is not None:
        return read_table(path, _SEPARATORS[suffix], rows)
    if is_zarr_store(path):
        return _read_anndata(path, zarr.open_group(path, mode="r"))
    if path.is_dir():
        return _read_10x_directory(path)
    if suffix == ".h5ad":
        return _read_anndata(path, open_files.enter_context(h5py.File(path, "r")))
    if suffix == ".h5":
        return _read_10x_h5(path)
    remedy = "Pass its directory." if ".mtx" in path.suffixes else f"Pass {_FORMATS}."
    raise CommandError(f"The suffix of {path} is not that of a supported format. {remedy}")


def _read_anndata(path: Path, root: h5py.Group | zarr.Group) -> AnnData:
    """Read the AnnData in `root`, the opened root group of `path`, leaving its matrices on disk where possible."""
    if "obs" not in root or "var" not in root or "mod" in root:
        raise CommandError(f"{path} is not an AnnData: its root holds {format_names(root)}. Pass {_FORMATS}.")
    # Before anndata 0.7, tables were arrays of records, which only the readers of whole files convert.
    if isinstance(root["obs"], h5py.Dataset):
        return anndata.read_h5ad(path)
    if isinstance(root["obs"], zarr.Array):
        return anndata.read_zarr(path)
    return read_store(root)


def _read_10x_h5(path: Path) -> AnnData:
    """Read all feature types from Cell Ranger's HDF5 file `path`, with unique feature names."""
    import scanpy.io

    with h5py.File(path, "r") as file:
        if "obs" in file:  # scanpy would take its slots for genomes
            raise CommandError(f"{path} holds an AnnData, not a 10x matrix. Rename it with the suffix .h5ad.")
    adata = scanpy.io.read_10x_h5(path, gex_only=False)
    adata.var_names_make_unique()  # as read_10x_mtx does, so that both of Cell Ranger's formats give the same names
    return adata


def _read_10x_directory(path: Path) -> AnnData:
    """Read all feature types from the single Cell Ranger `matrix.mtx` or `matrix.mtx.gz` in the directory `path`."""
    import scanpy.io

    matrix_paths = sorted([*path.glob("*matrix.mtx"), *path.glob("*matrix.mtx.gz")])
    prefixes = {matrix_path.name.rpartition("matrix.mtx")[0] for matrix_path in matrix_paths}
    if not prefixes:
        raise CommandError(f"The directory {path} holds neither a Zarr store nor a matrix.mtx. Pass {_FORMATS}.")
    if len(prefixes) > 1:
        names = format_names(matrix_path.name for matrix_path in matrix_paths)
        raise CommandError(f"{path} holds several matrices ({names}). Move each sample's files to its own directory.")
    is_compressed = matrix_paths[-1].suffix == ".gz"
    return scanpy.io.read_10x_mtx(path, gex_only=False, prefix=prefixes.pop(), compressed=is_compressed)
