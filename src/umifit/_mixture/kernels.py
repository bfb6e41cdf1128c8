"""Kernels for negative binomial sums over the non-zeros, for SIMD_WIDTH clusters or SIMD_WIDTH dispersions at once.

With μ = exposure × rate and w = 1 / (1 + φμ), log P(y) = −log(1 + φμ) / φ + y log(μw) + Σ_{j < y} log(1 + jφ) − log y!.
Only the first term remains for y = 0. It is smooth in the log exposure, so it is evaluated at interpolation nodes.

Unless a docstring says otherwise, `entries` is a CSR matrix (cells, genes), `exposure` is (cells,), and the last axis
of length SIMD_WIDTH holds one cluster in each lane.
"""

import math

from umifit._core.counts.tile import SparseEntries, get_entry_range
from umifit._core.numerics.jit import inline_jitable, kernel
from umifit._core.numerics.simd import SimdVector, fill_lanes, load_row, select_if_less, simd_log, simd_sum, store_row
from umifit._core.numerics.special import (
    STIRLING_THRESHOLD,
    compute_log1p_ratio_derivatives,
    compute_rising_antidifference,
)
from umifit._core.utils.arrays import Floats, Ints

MIN_SAFE_MEAN = 1e-28  # a product of `_MAX_PRODUCT_TERMS` means above this cannot underflow
_MAX_PRODUCT_TERMS = 10
_MIN_RESPONSIBILITY = 1e-3  # below this, a cell has no measurable effect on a cluster's dispersion


@inline_jitable
def _compute_log_rising_product(y: float, phi: SimdVector) -> SimdVector:
    """Return Σ_{j < y} log(1 + jφ) for the count `y` and each lane of `phi`."""
    product = fill_lanes(1.0)
    for j in range(1, int(min(y, STIRLING_THRESHOLD))):
        product = product * (1.0 + j * phi)
    result = simd_log(product)
    if y > STIRLING_THRESHOLD:
        result = (
            result
            + compute_rising_antidifference(fill_lanes(y), phi)[0]
            - compute_rising_antidifference(fill_lanes(STIRLING_THRESHOLD), phi)[0]
        )
    return result


@kernel
def compute_nonzero_loglik(
    entries: SparseEntries,
    exposure: Floats,
    rate: Floats,
    phi: Floats,
    leverage: Floats,
    responsibilities: Floats,
    can_multiply_means: bool,
    loglik: Floats,
) -> None:
    """Write each cell's Σ y log(μw), with its leave-one-out correction, to `loglik` (cells, SIMD_WIDTH).

    `rate`, `phi` and `leverage` are (genes, SIMD_WIDTH). `responsibilities` is (cells, SIMD_WIDTH), or has no rows for
    no correction. Leaving a count out moves the log rate by log(1 − yp) + μp, with p = responsibility × w × leverage,
    and the slope of the log-likelihood is (y − μ) w. The part of that product without y is in
    :func:`compute_zero_loglik`.

    Logarithms are most of the cost. If `can_multiply_means`, which requires all μ > MIN_SAFE_MEAN, consecutive equal
    counts share one. log(1 − yp) = −2 atanh(z) comes from its series in z = yp / (2 − yp), within 5% up to yp = 0.95.
    """
    max_run_length = _MAX_PRODUCT_TERMS if can_multiply_means else 1
    for cell in range(len(exposure)):
        total = fill_lanes(0.0)
        run_product = fill_lanes(1.0)
        run_length = 0
        run_y = 0.0
        needs_correction = len(responsibilities) > 0 and simd_sum(load_row(responsibilities, cell)) > 0
        for entry in get_entry_range(entries, cell):
            gene = entries.indices[entry]
            y = entries.data[entry]
            if y != run_y or run_length == max_run_length:
                total = total + run_y * simd_log(run_product)
                run_product = fill_lanes(1.0)
                run_length = 0
                run_y = y
            mu = exposure[cell] * load_row(rate, gene)
            inverse_w = 1.0 + load_row(phi, gene) * mu
            if needs_correction:
                influence = load_row(responsibilities, cell) * load_row(leverage, gene)  # p / w
                # (2 − yp) / w, with yp capped at 1.
                z_denominator = 2.0 * inverse_w - select_if_less(y * influence, inverse_w, y * influence, inverse_w)
                reciprocal = 1.0 / (z_denominator * inverse_w)  # one division gives both w and z
                w = z_denominator * reciprocal
                z = (2.0 * inverse_w - z_denominator) * inverse_w * reciprocal
                z_squared = z * z
                two_atanh = z * (2.0 + z_squared * (2 / 3 + z_squared * (0.4 + z_squared * z_squared * 1.4)))
                total = total + w * ((mu - y) * two_atanh + y * mu * influence * w)
            else:
                w = 1.0 / inverse_w
            run_product = run_product * (mu * w)
            run_length += 1
        store_row(loglik, cell, total + run_y * simd_log(run_product))


@kernel
def compute_zero_loglik(
    nodes: Floats, rate: Floats, phi: Floats, leverage: Floats, loglik: Floats, correction: Floats
) -> None:
    """Write an all-zero cell's −Σ log(1 + φμ) / φ to `loglik`, and Σ (μw)² × leverage to `correction`.

    The sums are over genes, at each exposure of `nodes` (node rows, SIMD_WIDTH): here the lanes are nodes. `correction`
    is the log-likelihood that the cell loses, per unit of responsibility, when it is left out of the rates. `rate` and
    `leverage` are (clusters, genes), and `phi` is (1 or clusters, genes). Both outputs are (clusters × node rows,
    SIMD_WIDTH), with each cluster's rows consecutive.
    """
    for row in range(len(loglik)):
        cluster = row // len(nodes)
        exposure = load_row(nodes, row % len(nodes))
        total_loglik = fill_lanes(0.0)
        total_correction = fill_lanes(0.0)
        for gene in range(rate.shape[1]):
            mu = exposure * rate[cluster, gene]
            phi_mu = phi[cluster % len(phi), gene] * mu
            mu_w = mu * (1.0 / (1.0 + phi_mu))
            total_loglik = total_loglik - mu * compute_log1p_ratio_derivatives(phi_mu)[0]
            total_correction = total_correction + mu_w * mu_w * leverage[cluster, gene]
        store_row(loglik, row, total_loglik)
        store_row(correction, row, total_correction)


@kernel
def add_loglik_constants(entries: SparseEntries, phi: Floats, loglik: Floats) -> None:
    """Add the terms without a rate, Σ_{j < y} log(1 + jφ) − log y!, to `loglik` (cells, SIMD_WIDTH).

    `phi` is (genes, SIMD_WIDTH).
    """
    for cell in range(len(loglik)):
        total = load_row(loglik, cell)
        for entry in get_entry_range(entries, cell):
            gene = entries.indices[entry]
            y = entries.data[entry]
            if y > 1:
                total = total + _compute_log_rising_product(y, load_row(phi, gene)) - math.lgamma(y + 1.0)
        store_row(loglik, cell, total)


@kernel
def accumulate_cluster_counts(entries: SparseEntries, responsibilities: Floats, sums: Floats) -> None:
    """Add Σ responsibility × y over cells to `sums` (genes, SIMD_WIDTH). `responsibilities` is (cells, SIMD_WIDTH)."""
    for cell in range(len(responsibilities)):
        if simd_sum(load_row(responsibilities, cell)) == 0:
            continue
        for entry in get_entry_range(entries, cell):
            gene = entries.indices[entry]
            store_row(sums, gene, load_row(sums, gene) + entries.data[entry] * load_row(responsibilities, cell))


@kernel
def accumulate_weighted_counts(
    entries: SparseEntries, exposure: Floats, responsibilities: Floats, phi_rate: Floats, sums: Floats
) -> None:
    """Add Σ responsibility × y w over cells to `sums` (genes, SIMD_WIDTH).

    `responsibilities` is (cells, SIMD_WIDTH), and `phi_rate` (genes, SIMD_WIDTH) is φ × rate.
    """
    for cell in range(len(responsibilities)):
        if simd_sum(load_row(responsibilities, cell)) == 0:
            continue
        for entry in get_entry_range(entries, cell):
            gene = entries.indices[entry]
            weight = load_row(responsibilities, cell) / (1.0 + exposure[cell] * load_row(phi_rate, gene))
            store_row(sums, gene, load_row(sums, gene) + entries.data[entry] * weight)


@kernel
def sum_weighted_exposures(nodes: Floats, node_weights: Floats, phi_rate: Floats, sums: Floats) -> None:
    """Write Σ responsibility × exposure × w over cells to `sums` (genes, SIMD_WIDTH), by interpolation.

    `node_weights` (nodes, SIMD_WIDTH) is the responsibilities times the interpolation basis of the exposures `nodes`.
    `phi_rate` (genes, SIMD_WIDTH) is φ × rate.
    """
    for gene in range(len(sums)):
        total = fill_lanes(0.0)
        for node in range(len(nodes)):
            total = total + nodes[node] * load_row(node_weights, node) / (1.0 + nodes[node] * load_row(phi_rate, gene))
        store_row(sums, gene, total)


@kernel
def accumulate_dispersion_loglik(
    entries: SparseEntries,
    exposure: Floats,
    responsibility: Floats,
    nodes: Floats,
    node_weights: Floats,
    rate: Floats,
    grid: Floats,
    loglik: Floats,
) -> None:
    """Add one cluster's log-likelihood at each dispersion of `grid` (1, SIMD_WIDTH) to `loglik` (genes, SIMD_WIDTH).

    It omits the terms without φ, and includes the Cox-Reid adjustment for the estimated `rate` (genes,). Cells are
    weighted by `responsibility` (cells,), whose interpolation weights at the exposures `nodes` are `node_weights`.
    """
    phi = load_row(grid, 0)
    for cell in range(len(responsibility)):
        if responsibility[cell] > _MIN_RESPONSIBILITY:
            for entry in get_entry_range(entries, cell):
                gene = entries.indices[entry]
                y = entries.data[entry]
                term = (0.0 - y) * simd_log(1.0 + phi * (exposure[cell] * rate[gene]))
                if y > 1:
                    term = term + _compute_log_rising_product(y, phi)
                store_row(loglik, gene, load_row(loglik, gene) + responsibility[cell] * term)
    for gene in range(len(rate)):
        total = load_row(loglik, gene)
        information = fill_lanes(1.0)
        for node in range(len(nodes)):
            mu = nodes[node] * rate[gene]
            total = total - node_weights[node] * mu * compute_log1p_ratio_derivatives(phi * mu)[0]
            information = information + node_weights[node] * mu * (1.0 / (1.0 + phi * mu))
        store_row(loglik, gene, total - 0.5 * simd_log(information))


@kernel
def accumulate_excess_deviance(
    entries: SparseEntries,
    exposure: Floats,
    labels: Ints,
    rates: Floats,
    dispersions: Floats,
    threshold: float,
    max_excess: float,
    min_count: float,
    excess: Floats,
) -> None:
    """Add Σ clip(deviance − `threshold`, 0, `max_excess`) over counts y > μ with y ≥ `min_count` to `excess` (cells,).

    `rates` and `dispersions` are (clusters, genes), and `labels` (cells,) selects each cell's row of them.
    """
    for cell in range(len(excess)):
        for entry in get_entry_range(entries, cell):
            gene = entries.indices[entry]
            y = entries.data[entry]
            mu = exposure[cell] * rates[labels[cell], gene]
            phi = dispersions[labels[cell], gene]
            # Above the mean, Pearson's χ² is an upper bound on the deviance, which avoids most logarithms.
            if y > mu and y >= min_count and (y - mu) ** 2 > threshold * mu * (1.0 + phi * mu):
                log_w_ratio = math.log1p(phi * (y - mu) / (1.0 + phi * mu))
                deviance = 2.0 * (y * math.log(y / mu) - (y + 1.0 / phi) * log_w_ratio)
                excess[cell] += min(max(deviance - threshold, 0.0), max_excess)


@kernel
def accumulate_weighted_cell_totals(
    entries: SparseEntries, gene_weights: Floats, totals: Floats, weighted_totals: Floats
) -> None:
    """Add each cell's Σ y to `totals` (cells,), and its Σ y × `gene_weights` (genes,) to `weighted_totals` (cells,).

    `entries` may be CSR or CSC.
    """
    for major_index in range(len(entries.indptr) - 1):
        if entries.is_csr:  # sums in registers do not wait for the previous store
            total = 0.0
            weighted_total = 0.0
            for entry in get_entry_range(entries, major_index):
                total += entries.data[entry]
                weighted_total += entries.data[entry] * gene_weights[entries.indices[entry]]
            totals[major_index] += total
            weighted_totals[major_index] += weighted_total
        else:
            for entry in get_entry_range(entries, major_index):
                totals[entries.indices[entry]] += entries.data[entry]
                weighted_totals[entries.indices[entry]] += entries.data[entry] * gene_weights[major_index]
