"""The search for a good optimum by splits and merges, and the choice of the number of clusters on held-out cells."""

from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from umifit._core.utils.arrays import Floats, Ints
from umifit._core.utils.threads import map_in_threads

from .em import EMProblem, EMState, compute_softmax, estimate_mixing_weights
from .initialization import normalize_to_unit_length, propose_bipartitions, run_kmeans

MAX_AUTO_CLUSTERS = 30  # the upper limit when the number is selected
MIN_CELLS_FOR_AUTO_CLUSTERS = 20  # with fewer cells, too few can be held out
_MAX_EM_ITERATIONS, _TRIAL_EM_ITERATIONS, _INITIAL_EM_ITERATIONS = 20, 5, 2
_N_INITIALIZATIONS = 4
_MAX_SINGLE_SPLIT_MOVES, _MOVES_PER_BATCH = 3, 2  # in one iteration of the search
_MIN_LOGLIK_INCREASE_PER_CELL = 0.01  # for a move to be accepted
_MIN_SPLIT_TO_MERGE_RATIO = 0.1  # the minimum of a split's log-likelihood increase / the cheapest merge's decrease
_SPLIT_REUSE_TOLERANCE = 0.1  # a split is reused while less than this fraction of its cells changed cluster
_HOLDOUT_STRIDE = 3  # one cell in this many is held out
_MIN_IMPROVEMENT_Z_SCORE = 2.0  # of the increase in held-out log-likelihood that justifies more clusters
_MAX_STEPS_WITHOUT_IMPROVEMENT = 3  # the number of cluster counts tried beyond the best


@dataclass(frozen=True)
class ClusterCountSelection:
    """The held-out log-likelihoods of mixtures with 1, 2, … clusters, and the selected number."""

    loglik_increase: Floats  # (counts tried,): per held-out cell, relative to one cluster
    standard_error: Floats  # (counts tried,): of the increase over the previous count
    n_clusters: int


@dataclass(frozen=True)
class _SplitProposal:
    """A split of one cluster in two."""

    loglik_increase: float
    cluster: int
    cells: Ints  # the cluster's cells when the split was found
    moved_cells: Ints  # the cells of the new cluster

    def apply_split(self, responsibilities: Floats) -> Floats:
        """Return `responsibilities` with a new last column, for the cluster of the moved cells."""
        expanded = np.column_stack([responsibilities, np.zeros(len(responsibilities))])
        expanded[self.moved_cells, -1], expanded[self.moved_cells, self.cluster] = (
            responsibilities[self.moved_cells, self.cluster],
            0,
        )
        return expanded


@dataclass(frozen=True)
class _HoldoutEvaluation:
    """A mixture fitted on training cells and scored on held-out cells."""

    training_state: EMState  # of the training cells
    holdout_posterior: Floats  # (held-out cells, clusters)
    holdout_loglik: Floats  # (held-out cells,)

    def is_significantly_better(self, other: _HoldoutEvaluation) -> bool:
        """Return whether the held-out log-likelihood exceeds that of `other` in a paired z-test."""
        increase = self.holdout_loglik - other.holdout_loglik
        return bool(increase.mean() > _MIN_IMPROVEMENT_Z_SCORE * _compute_standard_error(increase))


@dataclass(frozen=True)
class SplitMergeSearch:
    """A search on cells in a random order, with each block's embedding (cells, dimensions)."""

    problem: EMProblem
    embeddings: list[Floats]
    n_jobs: int | None

    def initialize_responsibilities(self, n_clusters: int, rng: np.random.Generator) -> Floats:
        """Return the best responsibilities of several EM runs from k-means, some of which merge extra clusters."""
        points = np.hstack(
            [
                embedding * np.sqrt(weight)
                for embedding, weight in zip(self.embeddings, self.problem.block_weights, strict=True)
            ]
        )
        sizes = n_clusters, min(n_clusters + max(2, n_clusters // 2), len(points))
        starts = [
            np.eye(size := sizes[i // 2 % 2])[run_kmeans((normalize_to_unit_length(points), points)[i % 2], size, rng)]
            for i in range(_N_INITIALIZATIONS)
        ]
        problem = self.problem.refit_dispersions(starts[0])

        def run_initialization(responsibilities: Floats) -> EMState:
            """Run EM from `responsibilities`, and merge clusters until `n_clusters` remain."""
            state = problem.run_em(responsibilities, _TRIAL_EM_ITERATIONS)
            while state.responsibilities.shape[1] > n_clusters:
                state = problem.run_em(_merge_closest_clusters(state), 1)
            return problem.run_em(state.responsibilities, _TRIAL_EM_ITERATIONS)

        states = map_in_threads(run_initialization, starts, n_jobs=self.n_jobs, label="Starting clusters")
        return max(states, key=lambda state: state.objective).responsibilities

    def run_split_merge(self, responsibilities: Floats) -> Floats:
        """Return the responsibilities after split-merge moves, made while they increase the likelihood."""
        problem, n_clusters = self.problem.refit_dispersions(responsibilities), responsibilities.shape[1]
        state, splits = problem.run_em(responsibilities, _MAX_EM_ITERATIONS), list[_SplitProposal]()

        def apply_move(splits: list[_SplitProposal]) -> EMState:
            """Apply `splits` to the current state, merge as many pairs of clusters, and run EM."""
            expanded = problem.run_em(
                reduce(lambda current, split: split.apply_split(current), splits, state.responsibilities),
                _TRIAL_EM_ITERATIONS - 1,
            )
            excluded_pair = (splits[0].cluster, n_clusters) if len(splits) == 1 else None
            for _ in splits:
                expanded = problem.run_em(_merge_closest_clusters(expanded, excluded_pair), _INITIAL_EM_ITERATIONS)
            return problem.run_em(expanded.responsibilities, _TRIAL_EM_ITERATIONS)

        def find_improvement(moves: list[list[_SplitProposal]]) -> EMState | None:
            """Return the first converged state from `moves` with a sufficient increase in the objective, or None."""
            min_objective = state.objective + _MIN_LOGLIK_INCREASE_PER_CELL * len(problem)
            for start in range(0, len(moves), _MOVES_PER_BATCH):
                batch = moves[start : start + _MOVES_PER_BATCH]
                results = map_in_threads(apply_move, batch, n_jobs=self.n_jobs, label="Moving clusters")
                best = max(results, key=lambda state: state.objective)
                # The leave-one-out objective is not monotonic, so the increase must persist after EM has converged.
                if (
                    best.objective > min_objective
                    and (best := problem.run_em(best.responsibilities, _MAX_EM_ITERATIONS)).objective > min_objective
                ):
                    return best
            return None

        for _ in range(n_clusters if n_clusters > 1 else 0):
            splits = self._propose_splits(problem, state.labels, splits)
            promising = [
                split
                for split in splits
                if split.loglik_increase * _compute_inverse_merge_costs(state).max() > _MIN_SPLIT_TO_MERGE_RATIO
            ]
            # Many splits at once let the boundaries between clusters shift, which no single move does.
            moves = [combined] if len(combined := promising[: n_clusters // 2]) > 1 else []
            if (best := find_improvement(moves + [[split] for split in promising[:_MAX_SINGLE_SPLIT_MOVES]])) is None:
                break
            problem = problem.refit_dispersions(best.responsibilities)
            state = problem.run_em(best.responsibilities, _MAX_EM_ITERATIONS)
        return state.responsibilities

    def select_cluster_count(self) -> tuple[ClusterCountSelection, Floats]:
        """Add clusters while the held-out likelihood increases; return the selection and all responsibilities."""
        is_holdout = np.arange(len(self.problem)) % _HOLDOUT_STRIDE == 0
        training_cells, holdout_problem = (
            np.flatnonzero(~is_holdout),
            self.problem.select_cells(np.flatnonzero(is_holdout)),
        )
        search = replace(
            self,
            problem=self.problem.select_cells(training_cells),
            embeddings=[points[training_cells] for points in self.embeddings],
        )

        def evaluate_on_holdout(responsibilities: Floats, max_iterations: int) -> _HoldoutEvaluation:
            """Run EM on the training cells from `responsibilities`, and score the held-out cells."""
            state = search.problem.refit_dispersions(responsibilities).run_em(responsibilities, max_iterations)
            problem = search.problem.refit_dispersions(state.responsibilities)
            scores = holdout_problem.combine_block_logliks(
                holdout_problem.compute_block_logliks(problem.fit_components(state.responsibilities))
            )
            return _HoldoutEvaluation(
                state, *compute_softmax(scores + np.log(estimate_mixing_weights(state.responsibilities)))
            )

        trials, best_index, splits = (
            [evaluate_on_holdout(np.ones((len(training_cells), 1)), 1)],
            0,
            list[_SplitProposal](),
        )
        while len(trials) < min(best_index + 1 + _MAX_STEPS_WITHOUT_IMPROVEMENT, MAX_AUTO_CLUSTERS):
            last_state = trials[-1].training_state
            if not (
                splits := search._propose_splits(search.problem, last_state.labels, splits, refit_dispersions=True)
            ):
                break
            trials.append(
                evaluate_on_holdout(splits[0].apply_split(last_state.responsibilities), 2 * _TRIAL_EM_ITERATIONS)
            )
            if not trials[-1].is_significantly_better(trials[best_index]):
                continue
            # The steps since the last improvement may have added clusters that this one does not need.
            while len(trials) > best_index + 2 and not trials[-1].is_significantly_better(
                merged_trial := evaluate_on_holdout(
                    _merge_closest_clusters(trials[-1].training_state), _TRIAL_EM_ITERATIONS
                )
            ):
                if not merged_trial.is_significantly_better(trials[best_index]):
                    break
                trials[-2:] = [merged_trial]
            best_index = len(trials) - 1
        responsibilities = np.empty((len(is_holdout), best_index + 1))
        responsibilities[training_cells], responsibilities[is_holdout] = (
            trials[best_index].training_state.responsibilities,
            trials[best_index].holdout_posterior,
        )
        holdout_logliks = np.array([trial.holdout_loglik for trial in trials])
        errors = [0.0, *map(_compute_standard_error, np.diff(holdout_logliks, axis=0))]
        return ClusterCountSelection(
            np.mean(holdout_logliks - holdout_logliks[0], axis=1), np.array(errors), best_index + 1
        ), responsibilities

    def _propose_splits(
        self,
        problem: EMProblem,
        labels: Ints,
        previous_splits: list[_SplitProposal],
        *,
        refit_dispersions: bool = False,
    ) -> list[_SplitProposal]:
        """Return each cluster's best split, in descending order of log-likelihood increase.

        With `refit_dispersions`, each split gets new dispersions. Those of the unsplit cluster have absorbed the
        differences that the split should find, and hide most of the increase if a few features carry it.
        """

        def run_cluster_em(cluster_problem: EMProblem, responsibilities: Floats, max_iterations: int) -> EMState:
            """Run EM on the cells of one cluster, after refitting its dispersions if `refit_dispersions` is set."""
            return (
                cluster_problem.refit_dispersions(responsibilities) if refit_dispersions else cluster_problem
            ).run_em(responsibilities, max_iterations, include_constants=refit_dispersions)

        def propose_split(cluster: int) -> _SplitProposal:
            """Return the best split of `cluster` from all embeddings, or its previous split if few cells changed."""
            cells = np.flatnonzero(labels == cluster)
            for split in previous_splits:
                moved_cells = np.intersect1d(split.moved_cells, cells)
                if len(np.setxor1d(split.cells, cells)) < _SPLIT_REUSE_TOLERANCE * len(cells) and 0 < len(
                    moved_cells
                ) < len(cells):
                    return replace(split, cluster=cluster, moved_cells=moved_cells)
            cluster_problem, bipartitions = (
                problem.select_cells(cells),
                [bipartition for points in self.embeddings for bipartition in propose_bipartitions(points[cells])],
            )
            best = max(
                (
                    run_cluster_em(cluster_problem, np.eye(2)[bipartition], _INITIAL_EM_ITERATIONS)
                    for bipartition in bipartitions
                ),
                key=lambda state: state.objective,
            )
            best = run_cluster_em(cluster_problem, best.responsibilities, _TRIAL_EM_ITERATIONS - 1)
            loglik_increase = best.objective - run_cluster_em(cluster_problem, np.ones((len(cells), 1)), 1).objective
            return _SplitProposal(loglik_increase, cluster, cells, cells[best.labels == 1])

        splittable = np.flatnonzero(np.bincount(labels) > 1).tolist()
        splits = map_in_threads(propose_split, splittable, n_jobs=self.n_jobs, label="Splitting clusters")
        return sorted(splits, key=lambda split: -split.loglik_increase)


def _compute_standard_error(differences: Floats) -> float:
    """Return the standard error of the mean of `differences`."""
    return float(differences.std(ddof=1) / np.sqrt(len(differences)))


def _compute_inverse_merge_costs(state: EMState) -> Floats:
    """Return 1 / the log-likelihood lost by merging each pair of clusters, as an upper triangular matrix.

    If a's cells lose D_ab under b's component, a shared one loses about 1 / (1 / D_ab + 1 / D_ba), as in Ward's method.
    """
    total_loglik = state.responsibilities.T @ state.weighted_loglik
    inverse_costs = 1 / np.maximum(np.diag(total_loglik)[:, None] - total_loglik, 1e-9)
    return np.triu(inverse_costs + inverse_costs.T, 1)


def _merge_closest_clusters(state: EMState, excluded_pair: tuple[int, int] | None = None) -> Floats:
    """Return the responsibilities after the merge that loses the least log-likelihood, other than `excluded_pair`."""
    inverse_costs = _compute_inverse_merge_costs(state)
    if excluded_pair is not None:
        inverse_costs[excluded_pair] = 0
    kept, dropped = np.unravel_index(inverse_costs.argmax(), inverse_costs.shape)
    merged = np.delete(state.responsibilities, dropped, axis=1)
    merged[:, kept] += state.responsibilities[:, dropped]
    return merged
