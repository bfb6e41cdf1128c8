"""The calibration of class probabilities from a labeled reference's leave-one-out log-likelihoods.

Real classes hold mislabeled cells and doublets, which a likelihood ratio of e^500 does not rule out, so each class's
log-likelihood deficit from the best is log-transformed. A ridge regression on all of those then corrects classes that
the components confuse consistently, as strongly as cross-validation supports.
"""

from dataclasses import dataclass, replace

import numpy as np

from umifit._core.utils.arrays import Floats, Ints

from .em import compute_softmax, estimate_mixing_weights

_RIDGE_PENALTIES = 100.0, 10.0, 1.0
_N_CALIBRATION_FOLDS = 4
_MIN_CELLS_PER_CLASS = 20  # on average; with fewer, the regression is skipped
_MAX_SCORES_PER_BLOCK = 2**19  # cells × classes; with the line above, it limits the regression to 161 classes
_LOG_SLOPE_BOUNDS, _LOG_WEIGHT_BOUNDS = (-2.0, 5.0), (-12.0, 0.0)
_MAX_RIDGE_ITERATIONS = 150


@dataclass(frozen=True)
class Calibration:
    """Logits x + [x 1] @ `ridge_coefficients`, with x = −slope × log(1 + max L − L), L = Σ weight × log-likelihood."""

    block_weights: Floats  # (blocks,)
    slope: float
    ridge_coefficients: Floats  # (classes + 1, classes)

    def transform_scores(self, block_logliks: Floats) -> Floats:
        """Return the transformed scores x (cells, classes) of `block_logliks` (blocks, cells, classes)."""
        weighted_loglik = np.tensordot(self.block_weights, block_logliks, 1)
        return -self.slope * np.log1p(weighted_loglik.max(axis=1, keepdims=True) - weighted_loglik)

    def compute_logits(self, block_logliks: Floats) -> Floats:
        """Return the logits (cells, classes) that replace the log-likelihoods in Bayes' rule."""
        transformed = self.transform_scores(block_logliks)
        return (
            transformed + _append_intercept(transformed) @ self.ridge_coefficients
            if self.ridge_coefficients.any()
            else transformed
        )


def fit_calibration(block_logliks: Floats, labels: Ints) -> Calibration:
    """Fit a calibration to the leave-one-out `block_logliks` (blocks, cells, classes) of cells in a random order."""
    from scipy import optimize

    log_prior = np.log(
        estimate_mixing_weights(np.bincount(labels, minlength=block_logliks.shape[2])[None].astype(np.float64))
    )
    block_logliks, labels = (
        block_logliks[:, : (max_cells := _MAX_SCORES_PER_BLOCK // block_logliks.shape[2])],
        labels[:max_cells],
    )
    n_blocks, n_cells, n_classes = block_logliks.shape
    # As in Platt scaling the targets fall just short of certainty, so that separable classes give a finite answer.
    targets = ((labels[:, None] == np.arange(n_classes)) * n_cells + 1 / n_classes) / (n_cells + 1)

    def build_calibration(log_parameters: Floats) -> Calibration:
        """Return the calibration without a ridge correction, from the log slope and the log block weights."""
        return Calibration(
            np.exp(log_parameters[1:]), float(np.exp(log_parameters[0])), np.zeros((n_classes + 1, n_classes))
        )

    def compute_loss(log_parameters: Floats) -> float:
        """Return the mean cross-entropy of the calibration with `log_parameters`."""
        return (
            _compute_cross_entropy(
                build_calibration(log_parameters).transform_scores(block_logliks) + log_prior, targets
            )[0]
            / n_cells
        )

    bounds = [_LOG_SLOPE_BOUNDS] + [_LOG_WEIGHT_BOUNDS] * n_blocks
    calibration = build_calibration(
        optimize.minimize(compute_loss, [1.0] + [-2.0] * n_blocks, method="L-BFGS-B", bounds=bounds).x
    )
    if n_cells < _MIN_CELLS_PER_CLASS * n_classes:
        return calibration
    transformed = calibration.transform_scores(block_logliks)
    design, offset, fold = (
        _append_intercept(transformed),
        transformed + log_prior,
        np.arange(n_cells) % _N_CALIBRATION_FOLDS,
    )
    best_loss, best_penalty = _compute_cross_entropy(offset, targets)[0], None
    for penalty in _RIDGE_PENALTIES:
        logits = offset.copy()
        for is_holdout in fold == np.arange(_N_CALIBRATION_FOLDS)[:, None]:
            logits[is_holdout] += design[is_holdout] @ _fit_multinomial_ridge(
                design[~is_holdout], offset[~is_holdout], targets[~is_holdout], penalty
            )
        if (holdout_loss := _compute_cross_entropy(logits, targets)[0]) >= best_loss:
            break
        best_loss, best_penalty = holdout_loss, penalty
    return (
        calibration
        if best_penalty is None
        else replace(calibration, ridge_coefficients=_fit_multinomial_ridge(design, offset, targets, best_penalty))
    )


def _append_intercept(matrix: Floats) -> Floats:
    """Return `matrix` with a last column of ones."""
    return np.column_stack([matrix, np.ones(len(matrix))])


def _compute_cross_entropy(logits: Floats, targets: Floats) -> tuple[float, Floats]:
    """Return the total cross-entropy of softmax(`logits`) against `targets`, and its gradient in the logits."""
    posterior, log_normalizer = compute_softmax(logits)
    return float(log_normalizer.sum() - (targets * logits).sum()), posterior - targets


def _fit_multinomial_ridge(design: Floats, offset: Floats, targets: Floats, penalty: float) -> Floats:
    """Return multinomial ridge coefficients, solved in whitened coordinates since the columns are highly correlated."""
    from scipy import optimize

    eigenvalues, eigenvectors = np.linalg.eigh(design.T @ design / 20 + penalty * np.eye(design.shape[1]))
    whitening = eigenvectors / np.sqrt(eigenvalues)

    def compute_loss_and_gradient(parameters: Floats) -> tuple[float, Floats]:
        """Return the penalized cross-entropy and its gradient at the flattened, whitened coefficients."""
        coefficients = whitening @ parameters.reshape(len(whitening), -1)
        cross_entropy, logit_gradient = _compute_cross_entropy(offset + design @ coefficients, targets)
        gradient = whitening.T @ (design.T @ logit_gradient + penalty * coefficients)
        return cross_entropy + penalty * float((coefficients**2).sum()) / 2, gradient.ravel()

    start = np.zeros(len(whitening) * targets.shape[1])
    solution = optimize.minimize(
        compute_loss_and_gradient,
        start,
        jac=True,
        method="L-BFGS-B",
        options={"maxiter": _MAX_RIDGE_ITERATIONS, "ftol": 1e-12},
    )
    return whitening @ solution.x.reshape(len(whitening), -1)
