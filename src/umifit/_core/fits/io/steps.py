"""The first and the last step of every per-gene fit: resolving its arguments and storing its result."""

from typing import NotRequired, TypedDict, Unpack

from anndata import AnnData

from umifit._core.models.base import Model
from umifit._core.storage import keys, transaction
from umifit._core.storage.columns import Mask

from . import storage
from .inputs import FitInputs, resolve_fit_inputs


class DataArguments(TypedDict):
    """The public arguments that select the data of a fit; see :func:`resolve_fit_inputs`."""

    layer: str | None
    size_factors: str | None
    groupby: NotRequired[str | None]
    mask_obs: NotRequired[Mask]
    mask_var: NotRequired[Mask]
    n_jobs: int | None


def prepare_fit(
    adata: AnnData, family: str, key_added: str | None, copy: bool, **arguments: Unpack[DataArguments]
) -> tuple[FitInputs, str]:
    """Validate the public arguments that all fits share, and return the inputs of the fit and its output key.

    The key is `key_added`, or else `family`, such as "nb". `adata` is not modified.
    """
    transaction.validate_adata(adata, copy=copy)
    key = keys.validate_output_key(adata.uns, family if key_added is None else key_added, keys.FIT_TYPE_KEY)
    return resolve_fit_inputs(adata, **arguments), key


def store_fit(
    adata: AnnData, key: str, inputs: FitInputs, model: Model, copy: bool, **params: object
) -> AnnData | None:
    """Atomically store `model`, fitted to `inputs`, under `key`. Return an annotated copy if `copy` is set, else None.

    `params` are the family's additional arguments, such as `dispersion`, which are recorded with the fit.
    """
    changes = storage.build_fit_changes(adata, key, inputs, model, **params)
    return transaction.apply_changes(adata, changes, copy=copy)
