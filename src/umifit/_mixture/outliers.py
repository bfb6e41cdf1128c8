"""The detection of cells that are outliers of their most likely class.

The likelihood is unsuitable: it is mostly the noise of thousands of genes, and a broad class fits any cell. So a cell
gets two statistics. Its *distance* from the class's center is along the discriminant axes, where an unknown type lies
between or beyond the classes. Its *excess* deviance is of counts above the class's means, in any gene.
"""

from dataclasses import dataclass, replace

import numpy as np

from umifit._core.utils.arrays import Bools, Floats, Ints

from .block_data import Block
from .components import ComponentParameters

_FALSE_POSITIVE_RATE = 0.01  # among cells like the reference's
_MAX_REFERENCE_CELLS, _MIN_REFERENCE_CELLS, _N_OUTLIER_FOLDS = 4000, 30, 3  # to estimate the thresholds
_MIN_RELATIVE_EXPOSURE = 1 / 16  # of the downsampled copies, which represent queries with small library sizes
_MAX_DISCRIMINANT_AXES = 40  # each class stores a square matrix of this size
_CELLS_PER_EXPOSURE_BIN = 800
_PRIOR_CELL_COUNT = 20  # the weight of the pooled covariance and mean in those of a class
_MAX_RELATIVE_EXPOSURE = 2.0  # a cell with a larger relative exposure is scaled down to it for its excess
_DEVIANCE_THRESHOLD, _MAX_EXCESS_PER_FEATURE = 4.0, 20.0  # the cap limits the influence of one gene
_MAX_DISPERSION = 0.3  # a dispersion above this comes from a few outliers, and would make any count plausible
_EXCESS_DEVIANCE_OFFSET = 5.0
_MIN_OUTLIER_THRESHOLD = 2.5  # in standard deviations, about the threshold if the statistics were normal
_PARAMETRIC_OUTLIER_THRESHOLD = 6.0  # on extreme deviances, which about one cell in 500 exceeds when the model is true


@dataclass(frozen=True)
class OutlierModel:
    """The null distribution of the two statistics. A log exposure is relative to the typical one of the class."""

    class_exposure: Floats  # (classes,): the typical exposure
    whitening: Floats  # (classes, axes, axes): whitens the noise at exposure 1, and diagonalizes the other variance
    biological_variance: Floats  # (classes, axes): the variance that is not noise
    trend_coefficients: Floats  # (classes + 2, 2): of the statistics on the class, the log exposure and its square
    log_exposure_grid: Floats  # (bins,): the mean log exposure
    residual_sd: Floats  # (2, bins): of the statistics around the trend
    thresholds: Floats  # (bins,): of the outlier score

    def compute_log_relative_exposure(self, exposure: Floats, labels: Ints) -> Floats:
        """Return log(`exposure` / that of each cell's class), clipped to the range that the trend was fitted on."""
        return np.clip(
            np.log(exposure / self.class_exposure[labels]),
            np.log(_MIN_RELATIVE_EXPOSURE),
            np.log(_MAX_RELATIVE_EXPOSURE),
        )

    def compute_distance_and_excess(
        self, projected_residuals: Floats, excess: Floats, exposure: Floats, labels: Ints
    ) -> Floats:
        """Return the logarithms of the squared Mahalanobis distance and of the excess deviance, as (cells, 2)."""
        squared_distance = np.zeros(len(labels))
        for label in np.unique(labels):
            in_class = labels == label
            variance = self.biological_variance[label] + 1 / exposure[in_class, None]
            squared_distance[in_class] = ((projected_residuals[in_class] @ self.whitening[label]) ** 2 / variance).sum(
                axis=1
            )
        return np.log(
            np.column_stack(
                [squared_distance + self.biological_variance.shape[1] + 1, excess + _EXCESS_DEVIANCE_OFFSET]
            )
        )

    def compute_outlier_score(self, statistics: Floats, log_exposure: Floats, labels: Ints) -> Floats:
        """Return the norm of the positive standardized residuals of `statistics` (cells, 2) from the trend."""
        positive_residuals = np.maximum(
            statistics - _build_trend_design(labels, len(self.class_exposure), log_exposure) @ self.trend_coefficients,
            0,
        )
        return np.hypot(
            *(
                positive_residuals.T
                / [np.interp(log_exposure, self.log_exposure_grid, scale) for scale in self.residual_sd]
            )
        )


def compute_relative_outlier_score(
    block: Block, components: ComponentParameters, labels: Ints, outlier_model: OutlierModel | None
) -> Floats:
    """Return each cell's outlier score / its threshold; without `outlier_model`, from extreme deviances alone."""
    if outlier_model is None:
        # The maximum of this many χ² variables exceeds the threshold in a few percent of cells.
        deviance_threshold = 2 * np.log(components.mean.shape[1]) + 4
        return (
            block.compute_excess_deviance(components, labels, deviance_threshold, np.inf, min_count=2)
            / _PARAMETRIC_OUTLIER_THRESHOLD
        )
    statistics = outlier_model.compute_distance_and_excess(
        *_compute_residuals_and_excess(block, components, labels, outlier_model.class_exposure), block.exposure, labels
    )
    log_exposure = outlier_model.compute_log_relative_exposure(block.exposure, labels)
    return outlier_model.compute_outlier_score(statistics, log_exposure, labels) / np.interp(
        log_exposure, outlier_model.log_exposure_grid, outlier_model.thresholds
    )


def fit_outlier_model(
    block: Block, components: ComponentParameters, responsibilities: Floats, n_blocks: int, rng: np.random.Generator
) -> OutlierModel | None:
    """Fit an outlier model on shuffled held-out cells and their downsampled copies; None if the cells are too few."""
    present_cells = np.flatnonzero(block.exposure)
    if len(present_cells) < _MIN_REFERENCE_CELLS:
        return None
    classes, n_classes = responsibilities[present_cells].argmax(axis=1), responsibilities.shape[1]
    class_exposure = np.exp(_compute_shrunk_class_means(np.log(block.exposure[present_cells]), classes, n_classes))
    holdout_cells = present_cells[np.argsort(classes[:_MAX_REFERENCE_CELLS], kind="stable")]
    parts = []
    for fold in range(_N_OUTLIER_FOLDS):
        cells, training_responsibilities = holdout_cells[fold::_N_OUTLIER_FOLDS], responsibilities.copy()
        training_responsibilities[cells] = 0
        holdout_block, fold_components = (
            block.select_cells(cells),
            block.fit_components(training_responsibilities, components.dispersion),
        )
        for is_downsampled, query in enumerate(
            (holdout_block, holdout_block.downsample_counts(_MIN_RELATIVE_EXPOSURE ** rng.random(len(cells)), rng))
        ):
            labels = query.compute_loglik(fold_components, include_constants=False).argmax(axis=1)
            indicators = np.full((2, len(cells)), [[fold], [is_downsampled]])
            parts.append(
                (
                    *_compute_residuals_and_excess(query, fold_components, labels, class_exposure),
                    query.exposure,
                    labels,
                    *indicators,
                )
            )
    projected_residuals, excess, exposure, labels, folds, downsampled = map(np.concatenate, zip(*parts, strict=True))

    noise, empty, statistics = (
        block.compute_noise_covariance(components, _compute_projection_axes(block, components, class_exposure)),
        np.empty(0),
        np.empty((len(folds), 2)),
    )

    def fit_covariances(cells: Bools) -> OutlierModel:
        """Return a partial model with only the class covariances, estimated on the mask `cells`."""
        decomposition = _decompose_class_covariances(projected_residuals[cells], exposure[cells], labels[cells], noise)
        return OutlierModel(class_exposure, *decomposition, empty, empty, empty, empty)

    for in_fold in folds == np.arange(_N_OUTLIER_FOLDS)[:, None]:
        statistics[in_fold] = fit_covariances(~in_fold & (downsampled == 0)).compute_distance_and_excess(
            projected_residuals[in_fold], excess[in_fold], exposure[in_fold], labels[in_fold]
        )
    model = fit_covariances(downsampled == 0)
    return _fit_outlier_thresholds(
        model,
        statistics,
        model.compute_log_relative_exposure(exposure, labels),
        labels,
        _FALSE_POSITIVE_RATE / n_blocks,
    )


def _compute_projection_axes(block: Block, components: ComponentParameters, class_exposure: Floats) -> Floats:
    """Return the discriminant axes; sums of them if they are many, since unlike PCA those ignore the feature order."""
    axes = block.compute_discriminant_axes(components, float(np.median(class_exposure)))
    return (
        axes
        if axes.shape[1] <= _MAX_DISCRIMINANT_AXES
        else axes @ np.eye(_MAX_DISCRIMINANT_AXES)[np.arange(axes.shape[1]) % _MAX_DISCRIMINANT_AXES]
    )


def _compute_residuals_and_excess(
    block: Block, components: ComponentParameters, labels: Ints, class_exposure: Floats
) -> tuple[Floats, Floats]:
    """Return each cell's projected residuals, which are linear and so hold at any exposure, and its excess deviance."""
    capped = block.scale_counts(np.minimum(_MAX_RELATIVE_EXPOSURE * class_exposure[labels] / block.exposure, 1))
    return (
        block.project_residuals(components, labels, _compute_projection_axes(block, components, class_exposure)),
        capped.compute_excess_deviance(
            components, labels, _DEVIANCE_THRESHOLD, _MAX_EXCESS_PER_FEATURE, max_dispersion=_MAX_DISPERSION
        ),
    )


def _decompose_class_covariances(
    projected_residuals: Floats, exposure: Floats, labels: Ints, noise: Floats
) -> tuple[Floats, Floats]:
    """Diagonalize each class's covariance, biological + `noise` / exposure; return bases and biological variances."""
    n_axes = projected_residuals.shape[1]
    sums = np.stack(
        [
            projected_residuals[in_class].T @ projected_residuals[in_class]
            - noise[label] * (1 / exposure[in_class]).sum()
            for label, in_class in enumerate(labels == np.arange(len(noise))[:, None])
        ]
    )
    sizes = np.bincount(labels, minlength=len(noise))[:, None, None]
    biological_covariance = (sums + _PRIOR_CELL_COUNT * sums.sum(axis=0) / len(labels)) / (sizes + _PRIOR_CELL_COUNT)
    ridge = 1e-6 * np.trace(noise, axis1=1, axis2=2)[:, None, None] + 1e-100  # as classes can outnumber features
    whitening = np.linalg.inv(np.linalg.cholesky(noise + ridge * np.eye(n_axes)))
    eigenvalues, eigenvectors = np.linalg.eigh(whitening @ biological_covariance @ whitening.swapaxes(1, 2))
    return whitening.swapaxes(1, 2) @ eigenvectors, np.maximum(eigenvalues, 0)


def _fit_outlier_thresholds(
    model: OutlierModel, statistics: Floats, log_exposure: Floats, labels: Ints, false_positive_rate: float
) -> OutlierModel:
    """Return `model` with the trend of `statistics`, and their SDs and the score thresholds in bins of exposure."""
    design, center = (
        _build_trend_design(labels, n_classes := len(model.class_exposure), log_exposure),
        statistics.mean(axis=0),
    )
    penalty = np.diag([_PRIOR_CELL_COUNT / 4] * n_classes + [1e-6, 1e-6])
    trend = np.linalg.solve(design.T @ design + penalty, design.T @ (statistics - center))
    trend[:n_classes] += center
    residuals = statistics - design @ trend
    n_bins = max(len(log_exposure) // _CELLS_PER_EXPOSURE_BIN, 1) if np.ptp(log_exposure) else 1
    bins = np.array_split(np.argsort(log_exposure, kind="stable"), n_bins)
    bin_centers, scales = (
        np.array([log_exposure[bin_cells].mean() for bin_cells in bins]),
        np.array([residuals[bin_cells].std(axis=0) for bin_cells in bins]),
    )
    model = replace(
        model, trend_coefficients=trend, log_exposure_grid=bin_centers, residual_sd=np.maximum(scales.T, 0.05)
    )
    outlier_scores = model.compute_outlier_score(statistics, log_exposure, labels)
    return replace(
        model,
        thresholds=np.maximum(
            [np.quantile(outlier_scores[bin_cells], 1 - false_positive_rate) for bin_cells in bins],
            _MIN_OUTLIER_THRESHOLD,
        ),
    )


def _build_trend_design(labels: Ints, n_classes: int, log_exposure: Floats) -> Floats:
    """Return the design (cells, classes + 2) of class indicators, the log exposure and its square."""
    return np.column_stack([np.eye(n_classes)[labels], log_exposure, log_exposure**2])


def _compute_shrunk_class_means(values: Floats, labels: Ints, n_classes: int) -> Floats:
    """Return each class's mean of `values`, including the overall mean with the weight of one cell."""
    return (np.bincount(labels, values, n_classes) + values.mean()) / (np.bincount(labels, minlength=n_classes) + 1)
