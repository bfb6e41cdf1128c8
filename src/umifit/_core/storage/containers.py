"""The containers that multimodal functions take: an AnnData, or a MuData from the optional package mudata."""

from typing import TYPE_CHECKING, cast

from anndata import AnnData

if TYPE_CHECKING:
    from mudata import MuData

# The value of a `type` alias is evaluated lazily, so `inspect.signature` works on annotations that use it.
type MultimodalData = AnnData | MuData


def cast_to_anndata(data: MultimodalData) -> AnnData:
    """Return `data` unchanged, typed for the storage functions that are declared for an AnnData.

    Those that the mixture calls use only the annotations, such as `.obs`, `.obsm` and `.uns`, which a MuData has too.
    """
    return cast("AnnData", data)
