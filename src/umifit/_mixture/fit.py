"""The two fitting procedures: clustering unlabeled cells, and estimating a reference from labeled cells.

Clustering uses nested samples: the search sample is a prefix of the fit sample, and all other cells are only scored.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from umifit._core.counts.counts import Counts
from umifit._core.utils.arrays import Floats, Ints, make_index_mask

from .block_data import Block, BlockData, shuffle_cells_by_hash
from .calibration import fit_calibration
from .components import ComponentParameters
from .em import EMProblem, compute_softmax, estimate_mixing_weights, restore_empty_clusters
from .initialization import compute_pca_embedding
from .model import BlockFit, ReferenceModel
from .outliers import fit_outlier_model
from .split_merge import ClusterCountSelection, SplitMergeSearch
from .tempering import SplitHalfScores, estimate_tempering, estimate_variance_inflation

MIN_SEARCH_SAMPLE_SIZE = 4000
MIN_FIT_SAMPLE_SIZE = 12_000
_SAMPLE_SIZE_PER_CLUSTER = 100  # enlarges the samples if there are many clusters
_FIT_TO_SEARCH_SAMPLE_RATIO = 3  # of the enlarged samples
_FINAL_EM_ITERATIONS = 5


@dataclass(frozen=True)
class MixtureFit:
    """A fitted mixture, with its clusters in descending order of size."""

    reference: ReferenceModel
    posterior: Floats  # (all cells, clusters)
    cluster_count_selection: ClusterCountSelection | None  # None if the number of clusters was given


@threadpool_limits.wrap(1, "blas")
def fit_mixture(
    block_data: list[BlockData],
    n_clusters: int | None,
    block_weights: Floats,
    rng: np.random.Generator,
    n_jobs: int | None,
) -> MixtureFit:
    """Cluster the cells: search on a sample, refine the components on a larger sample, and score all other cells.

    `n_clusters=None` selects the number on held-out cells. `block_weights` multiplies each block's log-likelihood.
    """
    shuffled_cells = shuffle_cells_by_hash(block_data, rng)
    min_sample_size = _SAMPLE_SIZE_PER_CLUSTER * (n_clusters or 1)
    fit_cells = shuffled_cells[: max(MIN_FIT_SAMPLE_SIZE, _FIT_TO_SEARCH_SAMPLE_RATIO * min_sample_size)]
    n_search_cells = max(MIN_SEARCH_SAMPLE_SIZE, min_sample_size)
    problem, features, search_features = _load_informative_features(block_data, fit_cells, block_weights)
    search_problem = problem.select_cells(np.arange(n_search_cells)) if n_search_cells < len(problem) else problem

    search_problem, responsibilities, selection = _search_clusters(
        search_problem, search_features, n_clusters, rng, n_jobs
    )
    split_halves = _compute_split_half_scores(search_problem, responsibilities)
    exponents = np.array([estimate_tempering(halves, responsibilities) for halves in split_halves])
    inflations = estimate_variance_inflation(split_halves, block_weights, exponents, responsibilities)

    problem, responsibilities = _refine_clusters(search_problem, problem.blocks, responsibilities)
    components = problem.fit_components(responsibilities)
    block_fits = _build_block_fits(block_data, features, components, block_weights)
    block_fits = [
        replace(fit, tempering_exponent=float(exponent), variance_inflation=inflation)
        for fit, exponent, inflation in zip(block_fits, exponents, inflations, strict=True)
    ]

    block_logliks = _score_other_cells(block_data, features, components, fit_cells)
    block_logliks[:, fit_cells] = problem.compute_block_logliks(components, responsibilities, include_constants=False)
    prior = estimate_mixing_weights(responsibilities)
    exposures = np.stack([block.exposure for block in block_data])
    posterior = ReferenceModel(block_fits, prior).compute_posterior(block_logliks, exposures, prior)
    del block_logliks, exposures  # lowers the peak memory, since the posterior is copied below
    posterior[fit_cells] = restore_empty_clusters(posterior[fit_cells], responsibilities)

    cluster_order = _order_clusters_by_size(posterior.argmax(axis=1)[shuffled_cells])
    posterior = posterior[:, cluster_order]
    posterior /= posterior.sum(axis=1, keepdims=True)
    responsibilities = responsibilities[:, cluster_order]
    search_responsibilities = responsibilities[: len(search_problem)]
    for index, block in enumerate(search_problem.blocks):
        ordered_components = components[index].select_clusters(cluster_order)
        block_fits[index] = replace(
            block_fits[index],
            components=block_fits[index].components.select_clusters(cluster_order),
            variance_inflation=inflations[index][np.ix_(cluster_order, cluster_order)],
            outlier_model=fit_outlier_model(block, ordered_components, search_responsibilities, len(block_fits), rng),
        )
    return MixtureFit(ReferenceModel(block_fits, estimate_mixing_weights(responsibilities)), posterior, selection)


@threadpool_limits.wrap(1, "blas")
def fit_reference(
    block_data: list[BlockData], features: list[Ints], labels: Ints, rng: np.random.Generator
) -> ReferenceModel:
    """Fit one component to each class of `labels` (cells,), numbered from 0, with a calibration and outlier models.

    `features` lists each block's feature indices. The fit uses a sample that drops cells from the largest classes.
    """
    shuffled_cells = shuffle_cells_by_hash(block_data, rng, labels)
    class_sizes = np.bincount(labels[shuffled_cells])
    rank_in_class = pd.Series(shuffled_cells).groupby(labels[shuffled_cells]).cumcount().to_numpy()
    sample_size = max(MIN_FIT_SAMPLE_SIZE, _SAMPLE_SIZE_PER_CLUSTER * len(class_sizes))
    fit_cells = shuffled_cells[np.sort(np.argsort(rank_in_class, kind="stable")[:sample_size])]

    responsibilities = np.eye(len(class_sizes))[labels[fit_cells]]
    problem = _load_em_problem(block_data, fit_cells, features, np.ones(len(block_data)))
    problem = problem.refit_dispersions(responsibilities).refit_dispersions(responsibilities, per_cluster=True)
    components = problem.fit_components(responsibilities)
    block_logliks = problem.compute_block_logliks(components, responsibilities, include_constants=False)
    calibration = fit_calibration(block_logliks, labels[fit_cells])

    block_fits = _build_block_fits(block_data, features, components, calibration.slope * calibration.block_weights)
    for index, block in enumerate(problem.blocks):
        outlier_model = fit_outlier_model(block, components[index], responsibilities, len(block_fits), rng)
        block_fits[index] = replace(block_fits[index], outlier_model=outlier_model)
    return ReferenceModel(block_fits, class_sizes / class_sizes.sum(), calibration)


def _search_clusters(
    problem: EMProblem,
    search_features: list[Ints],
    n_clusters: int | None,
    rng: np.random.Generator,
    n_jobs: int | None,
) -> tuple[EMProblem, Floats, ClusterCountSelection | None]:
    """Find clusters by split-merge EM on each block's `search_features`, and then run EM on all features.

    Returns `problem` with fitted dispersions and with block weights that correct for correlated features, the
    responsibilities (cells, clusters), and the selection of the number of clusters if `n_clusters` is None.
    """
    reduced_blocks = [
        block.select_features(features) for block, features in zip(problem.blocks, search_features, strict=True)
    ]
    reduced_problem = replace(problem, blocks=reduced_blocks)
    search = SplitMergeSearch(reduced_problem, [compute_pca_embedding(block, rng) for block in reduced_blocks], n_jobs)
    if n_clusters is None:
        selection, responsibilities = search.select_cluster_count()
    else:
        selection = None
        responsibilities = search.initialize_responsibilities(n_clusters, rng)
    if len(problem.blocks) > 1:
        split_halves = _compute_split_half_scores(reduced_problem.refit_dispersions(responsibilities), responsibilities)
        exponents = np.array([estimate_tempering(halves, responsibilities) for halves in split_halves])
        balanced_weights = problem.block_weights * exponents / exponents.max()
        search = replace(search, problem=replace(reduced_problem, block_weights=balanced_weights))
    responsibilities = search.run_split_merge(responsibilities)

    problem = replace(search.problem, blocks=problem.blocks).refit_dispersions(responsibilities)
    if any(
        len(features) < block.matrix.shape[1] for block, features in zip(problem.blocks, search_features, strict=True)
    ):
        responsibilities = problem.run_em(responsibilities, 2 * _FINAL_EM_ITERATIONS).responsibilities
    return problem.refit_dispersions(responsibilities), responsibilities, selection


def _refine_clusters(
    search_problem: EMProblem, fit_blocks: list[Block], responsibilities: Floats
) -> tuple[EMProblem, Floats]:
    """Extend the `responsibilities` of the search sample by EM to the cells of `fit_blocks`, which begin with it.

    Returns the problem of `fit_blocks` with its final dispersions, and its responsibilities (cells, clusters).
    """
    problem = replace(search_problem, blocks=fit_blocks)
    if len(search_problem) < len(problem):
        components = search_problem.fit_components(responsibilities)
        loglik = problem.combine_block_logliks(problem.compute_block_logliks(components, include_constants=False))
        extended, _ = compute_softmax(loglik + np.log(estimate_mixing_weights(responsibilities)))
        extended[: len(search_problem)] = responsibilities
        responsibilities = problem.run_em(extended, _FINAL_EM_ITERATIONS).responsibilities
    problem = problem.refit_dispersions(responsibilities, per_cluster=True)
    if "cluster" in problem.dispersion_modes:
        responsibilities = problem.run_em(responsibilities, _FINAL_EM_ITERATIONS).responsibilities
        problem = problem.refit_dispersions(responsibilities, per_cluster=True)
    return problem, responsibilities


def _score_other_cells(
    block_data: list[BlockData], features: list[Ints], components: list[ComponentParameters], fit_cells: Ints
) -> Floats:
    """Return log-likelihoods (blocks, all cells, clusters) of the cells outside `fit_cells`, and zeros for those."""
    cell_mask = ~make_index_mask(fit_cells, len(block_data[0].row_index))
    logliks = [
        block.score_cells(block_components, block_features, cell_mask)[0]
        for block, block_components, block_features in zip(block_data, components, features, strict=True)
    ]
    return np.stack(logliks)


def _order_clusters_by_size(labels: Ints) -> Ints:
    """Return the distinct `labels`, the most frequent first; ties go by first occurrence."""
    clusters, first_index, sizes = np.unique(labels, return_index=True, return_counts=True)
    return clusters[np.lexsort((first_index, -sizes))]


def _load_em_problem(
    block_data: list[BlockData], cells: Ints, features: list[Ints], block_weights: Floats
) -> EMProblem:
    """Load `cells` and each block's `features` into a problem whose dispersions are not yet fitted."""
    blocks = [block.load_block(cells, indices) for block, indices in zip(block_data, features, strict=True)]
    return EMProblem(blocks, [block.dispersion_mode for block in block_data], block_weights, [None] * len(blocks))


def _load_informative_features(
    block_data: list[BlockData], cells: Ints, block_weights: Floats
) -> tuple[EMProblem, list[Ints], list[Ints]]:
    """Select each block's features on `cells` and load them, in one pass over the block.

    Returns the problem, each block's selected feature indices, and the problem's columns that the search uses.
    """
    # A block that none of `cells` has stays in its storage, since its features are then selected on all its cells.
    materialized = [block.materialize_cells(cells) if block.exposure[cells].any() else block for block in block_data]
    selections = [block.select_informative_features(cells) for block in materialized]
    features = [indices for indices, _ in selections]
    search_features = [indices for _, indices in selections]
    return _load_em_problem(materialized, cells, features, block_weights), features, search_features


def _compute_split_half_scores(problem: EMProblem, responsibilities: Floats) -> list[SplitHalfScores]:
    """Fit the components, and return each block's leave-one-out log-likelihoods from two halves of its features."""
    return [
        SplitHalfScores.from_block(block, components, responsibilities)
        for block, components in zip(problem.blocks, problem.fit_components(responsibilities), strict=True)
    ]


def _build_block_fits(
    block_data: list[BlockData], features: list[Ints], components: list[ComponentParameters], block_weights: Floats
) -> list[BlockFit]:
    """Return each block's fit, with the columns of `components` changed from the order of `features` to ascending."""
    return [
        BlockFit(
            name=block.name,
            is_gaussian=not isinstance(block.matrix, Counts),
            feature_names=block.feature_names,
            exposure_method=block.exposure_method,
            reference_count=block.get_reference_counts(),
            feature_indices=np.sort(indices),
            components=block_components.select_features(np.argsort(indices)),
            weight=float(weight),
        )
        for block, indices, block_components, weight in zip(
            block_data, features, components, block_weights, strict=True
        )
    ]
