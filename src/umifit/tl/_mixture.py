"""Clustering with a mixture of count distributions."""

from collections.abc import Mapping

from umifit._core.storage import columns, keys, transaction
from umifit._core.storage.accessors import Key, accept_accessors
from umifit._core.storage.columns import Mask
from umifit._core.storage.containers import MultimodalData, cast_to_anndata
from umifit._core.utils.arrays import Seed, create_rng
from umifit._core.utils.validation import validate_positive_integer
from umifit._docs import add_shared_docs
from umifit._mixture.fit import fit_mixture
from umifit._mixture.io import storage
from umifit._mixture.io.block_locations import BlockNames, list_block_names, locate_blocks, validate_multimodal_target
from umifit._mixture.io.inputs import read_block_data, require_enough_cells, require_nonempty_blocks
from umifit._mixture.io.settings import BlockSettings, resolve_block_weights


@accept_accessors()
@add_shared_docs
def mixture(
    data: MultimodalData,
    n_clusters: int | None = None,
    *,
    blocks: BlockNames = None,
    likelihood: str | Mapping[str, str] = "nb",
    dispersion: str | float | Mapping[str, str | float] = "gene",
    block_weights: Mapping[str, float] | None = None,
    size_factors: Key | Mapping[Key, Key | None] | None = keys.SIZE_FACTORS_KEY,
    layer: Key | None = None,
    mask_obs: Mask = None,
    mask_var: Mask | Mapping[str, Mask] = None,
    key_added: str = storage.DEFAULT_MIXTURE_KEY,
    rng: Seed = None,
    n_jobs: int | None = None,
    copy: bool = False,
) -> MultimodalData | None:
    """Cluster cells on their counts, with mean size factor(cell, block) × rate(feature, block, cluster).

    A block is one modality, such as genes or antibodies. `likelihood`, `dispersion`, `size_factors` and `mask_var` also
    take a dict by block.

    Writes `obs["mixture"]` (largest cluster first), `obs["mixture_confidence"]`, `obsm["mixture_posterior"]`, the size
    factors `obsm["mixture_exposure"]` (cells × blocks), and each cluster's means and dispersions in `uns["mixture"]`,
    which :func:`umifit.get.params` returns and :func:`classify` scores other cells against.

    The confidence is the posterior probability of a cell's cluster among the clusters of this mixture. It does not say
    whether the cluster is a cell type, or is reproducible.

    Parameters
    ----------
    data
        An AnnData or a MuData. A cell whose block is absent, empty or all NaN is scored on its other blocks.
    n_clusters
        The number of clusters. By default, clusters are added while they increase the likelihood of held-out cells.
    blocks
        A list of `"X"`, layers, `.obsm` keys, feature types or modalities, or the name of a `.var` column that splits
        `X`. By default the modalities, or `X`, split by `feature_types` if that column exists.
    likelihood
        `"nb"`, `"poisson"`, or `"gaussian"` for transformed measurements.
    dispersion
        One for each `"gene"`, one `"shared"` by a block, one for each gene and `"cluster"`, or a number. It is φ in
        variance = μ + φμ², and the variance itself in a Gaussian block.
    block_weights
        By block, a factor on its log-likelihood, in addition to the one that corrects for its correlated features.
    size_factors
        The `.obs` column of size factors, or None for equal ones. By default the genes, or the first whole matrix, use
        `obs["size_factors"]`, an antibody panel uses a median of ratios, and any other block uses its library sizes.
    $layer
    mask_obs
        The cells to cluster: a boolean array, or the name of a boolean `.obs` column. The others get no label.
    mask_var
        The features to use: a boolean array, or the name of a boolean `.var` column. By default each block's 2,000 most
        variable features, and more if there are fewer than about 2,000 cells.
    key_added
        Replaces the prefix `mixture` of the stored keys.
    $rng
    $n_jobs
    $copy

    Examples
    --------
    >>> import umifit as uf
    >>> adata = uf.datasets.simulate_mixture(300, 100, n_clusters=3)
    >>> uf.tl.mixture(adata)
    >>> adata.obs["mixture"].cat.categories.tolist()
    ['0', '1', '2']
    """
    validate_multimodal_target(data, copy=copy)
    key = keys.validate_output_key(data.uns, key_added, keys.MIXTURE_TYPE_KEY)
    if n_clusters is not None:
        n_clusters = validate_positive_integer("n_clusters", n_clusters)
    locations = locate_blocks(data, blocks, layer)
    block_names = [location.name for location in locations]
    settings = BlockSettings(likelihood, dispersion, size_factors, mask_var)
    settings.validate_block_names(block_names)
    weights = resolve_block_weights(block_weights, block_names)
    obs_mask = columns.resolve_mask(cast_to_anndata(data), "obs", mask_obs)
    block_data, changes = read_block_data(data, locations, settings, obs_mask, n_jobs)
    require_nonempty_blocks(block_data)
    require_enough_cells(block_data, n_clusters)

    fit = fit_mixture(block_data, n_clusters, weights, create_rng(rng), n_jobs)

    params = {
        "blocks": list_block_names(blocks),
        "likelihood": [settings.get_likelihood(name) for name in block_names],
        "dispersion": [str(block.dispersion_mode) for block in block_data],
        "block_weights": weights,
    }
    changes |= storage.build_mixture_changes(data, key, fit, block_data, locations[0], obs_mask, params)
    return transaction.apply_changes(cast_to_anndata(data), changes, copy=copy)
