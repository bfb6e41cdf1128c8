"""Storing mixtures and predictions in an AnnData or a MuData, and loading mixtures.

Components are stored in `.uns` with their features' names, so they stay valid when cells or genes are subset.
"""

import numpy as np
import pandas as pd
from anndata import AnnData

from umifit._core.fits.fit import fit_nb_by_group
from umifit._core.fits.io.inputs import CellSelection
from umifit._core.fits.io.storage import load_fit
from umifit._core.fits.io.stored_fit import StoredFit, build_stale_fit_error, find_counts_layer
from umifit._core.storage import columns, keys
from umifit._core.storage.containers import MultimodalData, cast_to_anndata
from umifit._core.storage.counts import get_counts
from umifit._core.storage.records import load_record
from umifit._core.storage.results import build_gene_group_columns
from umifit._core.storage.schema import (
    BlockRecord,
    MixtureRecord,
    Params,
    PredictionRecord,
    deserialize_fields,
    serialize_fields,
)
from umifit._core.storage.transaction import Changes, build_removal_changes, validate_adata
from umifit._core.utils.arrays import Bools, Floats
from umifit._core.utils.hashing import hash_array
from umifit._mixture.block_data import BlockData
from umifit._mixture.classification import Classification
from umifit._mixture.components import ComponentParameters
from umifit._mixture.fit import MixtureFit
from umifit._mixture.model import BlockFit, ReferenceModel
from umifit._mixture.outliers import OutlierModel

from .block_locations import BlockLocation

DEFAULT_MIXTURE_KEY = keys.MIXTURE_KEY
DEFAULT_PREDICTION_KEY = "predicted"
CONFIDENCE_SUFFIX = "confidence"
POSTERIOR_SUFFIX = "posterior"
LOGLIK_SUFFIX = "loglik"
OUTLIER_SUFFIX = "outlier"
EXPOSURE_SUFFIX = "exposure"

_TOTALS_RTOL = 1e-10  # gene totals are recovered from reference counts, so they differ by rounding error


def has_mixture(data: MultimodalData, key: str) -> bool:
    """Return whether `data.uns[key]` is a fitted mixture."""
    return keys.has_record(data.uns, key, keys.MIXTURE_TYPE_KEY)


def build_mixture_changes(
    data: MultimodalData,
    key: str,
    mixture: MixtureFit,
    block_data: list[BlockData],
    first_location: BlockLocation,
    obs_mask: Bools,
    params: Params,
) -> Changes:
    """Return the changes that store `mixture` under `key`, and that remove the previous result there.

    `first_location` is that of the first block, which diagnostics use. The posterior is set to NaN outside `obs_mask`.
    """
    labels = np.arange(mixture.posterior.shape[1]).astype(str).astype(object)
    exposure = np.column_stack([block.exposure for block in block_data])
    annotations = _build_assignment_changes(key, mixture.posterior, labels, obs_mask)
    annotations |= Changes(obsm={keys.format_column_name(key, EXPOSURE_SUFFIX): exposure})
    block_fits = mixture.reference.blocks
    is_in_layers = first_location.adata is data and first_location.obsm_key is None
    record: MixtureRecord = {
        "umifit_mixture": keys.FORMAT_VERSION,
        "params": params | {"n_clusters": len(labels), "layer": first_location.layer},
        "labels": labels,
        "prevalence": mixture.reference.mixing_weights,
        "blocks": {str(index): _serialize_block_fit(fit) for index, fit in enumerate(block_fits)},
        "diagnosable": is_in_layers and not block_fits[0].is_gaussian,
        "slots": annotations.list_keys_by_slot(),
    }
    if mixture.cluster_count_selection is not None:
        record["choice"] = serialize_fields("cluster_choice", mixture.cluster_count_selection)
    return _build_replacement_changes(data, key, annotations, record)


def build_prediction_changes(
    data: MultimodalData,
    key: str,
    reference: ReferenceModel,
    labels: np.ndarray,
    classification: Classification,
    obs_mask: Bools,
    prior: Floats,
) -> Changes:
    """Return the changes that store `classification` under `key`, and that remove the previous result there.

    `labels` names the classes. The posterior and the log-likelihoods are set to NaN outside `obs_mask`.
    """
    block_names = [block.name for block in reference.blocks]
    block_logliks = classification.block_logliks
    block_logliks[:, ~obs_mask] = np.nan
    loglik_key = keys.format_column_name(key, LOGLIK_SUFFIX)
    logliks = {loglik_key: block_logliks.sum(axis=0)}
    for name, loglik in zip(block_names, block_logliks, strict=True):
        logliks[keys.format_column_name(loglik_key, name.replace("/", "_"))] = loglik  # HDF5 reads "/" as a group
    annotations = _build_assignment_changes(key, classification.posterior, labels, obs_mask)
    annotations |= Changes(obs={keys.format_column_name(key, OUTLIER_SUFFIX): classification.is_outlier}, obsm=logliks)
    block_weights = np.array([block.weight * block.tempering_exponent for block in reference.blocks])
    record: PredictionRecord = {
        "umifit_prediction": keys.FORMAT_VERSION,
        "params": {"blocks": block_names, "block_weights": block_weights, "prior": prior},
        "labels": labels,
        "slots": annotations.list_keys_by_slot(),
    }
    return _build_replacement_changes(data, key, annotations, record)


def _build_assignment_changes(key: str, posterior: Floats, labels: np.ndarray, obs_mask: Bools) -> Changes:
    """Return the changes that store each cell's most probable label, its probability, and `posterior`.

    Cells outside `obs_mask` get no label, and their rows of `posterior` (cells, clusters) are set to NaN in place.
    """
    assigned = pd.Categorical.from_codes(np.where(obs_mask, posterior.argmax(axis=1), -1), labels.tolist())
    posterior[~obs_mask] = np.nan
    return Changes(
        obs={key: assigned, keys.format_column_name(key, CONFIDENCE_SUFFIX): posterior.max(axis=1)},
        obsm={keys.format_column_name(key, POSTERIOR_SUFFIX): posterior},
    )


def _build_replacement_changes(
    data: MultimodalData, key: str, annotations: Changes, record: MixtureRecord | PredictionRecord
) -> Changes:
    """Return the changes that remove the annotations of `data.uns[key]`, and then store `annotations` and `record`."""
    removals = build_removal_changes(load_record(data.uns, key))
    return removals | annotations | Changes(uns={key: record})


def _serialize_block_fit(block: BlockFit) -> BlockRecord:
    """Return the stored record of `block`, which omits the leverages."""
    record: BlockRecord = serialize_fields("block", block)
    record["mean"] = block.components.mean
    record["dispersion"] = block.components.dispersion
    record["features"] = np.asarray(block.feature_names, dtype=object)
    if block.outlier_model is not None:
        record["norms"] = serialize_fields("outlier_model", block.outlier_model)
    return record


def _deserialize_block_fit(record: BlockRecord) -> BlockFit:
    """Return the block fit that `record` stores, with leverages of 0."""
    outlier_model = OutlierModel(**deserialize_fields("outlier_model", record["norms"])) if "norms" in record else None
    return BlockFit(
        feature_names=pd.Index(record["features"].tolist()),
        components=ComponentParameters(record["mean"], record["dispersion"], np.zeros_like(record["mean"])),
        outlier_model=outlier_model,
        **deserialize_fields("block", record),
    )


def load_mixture(data: MultimodalData, key: str) -> tuple[ReferenceModel, np.ndarray]:
    """Return the mixture stored in `data.uns[key]` and its cluster labels. Raise a KeyError if there is none."""
    if not has_mixture(data, key):
        raise KeyError(f"There is no mixture {key!r}. Run umifit.tl.mixture first.")
    record: MixtureRecord = load_record(data.uns, key)
    keys.check_format_version(key, record["umifit_mixture"])
    blocks = [_deserialize_block_fit(record["blocks"][str(index)]) for index in range(len(record["blocks"]))]
    return ReferenceModel(blocks, record["prevalence"]), _resolve_cluster_labels(data, key, record["labels"])


def _resolve_cluster_labels(data: MultimodalData, key: str, stored_labels: np.ndarray) -> np.ndarray:
    """Return the names in `data.obs[key]` if they map one-to-one to the clusters, and otherwise `stored_labels`."""
    labels = np.array(stored_labels.tolist(), dtype=object)
    posterior_key = keys.format_column_name(key, POSTERIOR_SUFFIX)
    if key not in data.obs or posterior_key not in data.obsm:
        return labels
    clusters = np.asarray(data.obsm[posterior_key]).argmax(axis=1)
    names = columns.get_column(cast_to_anndata(data), "obs", key, "model").array
    pairs = pd.DataFrame({"cluster": clusters, "name": names}).dropna().drop_duplicates().sort_values("cluster")
    is_one_to_one = pairs["cluster"].tolist() == list(range(len(labels))) and pairs["name"].is_unique
    return np.array(pairs["name"].tolist(), dtype=object) if is_one_to_one else labels


def build_component_table(data: MultimodalData, key: str) -> pd.DataFrame:
    """Return the means and dispersions of the mixture `key`, with a row for each block, cluster and fitted feature."""
    reference, labels = load_mixture(data, key)
    tables = []
    for block in reference.blocks:
        mean = block.components.mean
        table = build_gene_group_columns(block.feature_names[block.feature_indices], labels)
        table["block"] = block.name
        table["mean"] = mean.ravel()
        table["dispersion"] = np.broadcast_to(block.components.dispersion, mean.shape).ravel()
        tables.append(pd.DataFrame(table, index=table["gene"]))
    return pd.concat(tables)


def load_gene_fit_or_mixture(adata: AnnData, key: str | None, n_jobs: int | None = None) -> StoredFit:
    """Load the per-gene fit `key`; if `key` is a mixture, fit a negative binomial within its clusters instead."""
    validate_adata(adata, copy=False)
    if key is not None and has_mixture(adata, key):
        return _fit_nb_within_clusters(adata, key, n_jobs)
    return load_fit(adata, key)


def _fit_nb_within_clusters(adata: AnnData, key: str, n_jobs: int | None) -> StoredFit:
    """Fit a negative binomial to each cluster and gene of the first block of the mixture `key`, at its exposures.

    Nothing is stored in `adata`.
    """
    reference, _ = load_mixture(adata, key)
    block = reference.blocks[0]
    record: MixtureRecord = load_record(adata.uns, key)
    if not record["diagnosable"]:
        raise ValueError(
            f"Diagnostics need counts in X or a layer, but the first block of the mixture, {block.name!r}, is not such "
            "a matrix. List one first in blocks= of umifit.tl.mixture."
        )
    exposure_key = keys.format_column_name(key, EXPOSURE_SUFFIX)
    if key not in adata.obs or exposure_key not in adata.obsm:
        raise build_stale_fit_error(key, record, "its entries in .obs or .obsm have")
    obs_mask = columns.get_column(adata, "obs", key, "model").notna().to_numpy()
    selection = CellSelection.from_exposures(adata, obs_mask, np.asarray(adata.obsm[exposure_key])[:, 0], key)
    gene_mask = np.asarray(adata.var_names.isin(block.feature_names))
    if not gene_mask.any():
        raise build_stale_fit_error(key, record, "the genes have")

    def has_fitted_totals(totals: Floats) -> bool:
        """Return whether the gene `totals` of a layer are those that the mixture was fitted on, in any order."""
        reference_count = block.reference_count[block.feature_names.isin(adata.var_names)]
        expected = np.sort(reference_count) * selection.cells.exposure.sum()
        return len(totals) == len(expected) and np.allclose(np.sort(totals), expected, rtol=_TOTALS_RTOL, atol=0)

    layer = find_counts_layer(adata, key, record, selection.fitted_mask, gene_mask, has_fitted_totals)
    counts = get_counts(adata, layer, n_jobs).select(cells=selection.fitted_mask, genes=gene_mask)
    model = fit_nb_by_group(counts, selection.cells, "gene")
    # A stored diagnosis is valid only for the clusters and the counts that it was computed from.
    fingerprint = f"{selection.fingerprint}:{hash_array(model.total.sum(axis=0)).sum():016x}"
    fit_record: MixtureRecord = {**record, "diagnosed": fingerprint, "family": model.family}
    if record.get("diagnosed") != fingerprint:
        fit_record.pop("diagnosis", None)
    return StoredFit(adata, key, fit_record, model, selection, gene_mask)
