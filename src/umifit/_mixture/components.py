"""The parameters of the components of a mixture in one block, with one component for each cluster."""

from dataclasses import dataclass

from umifit._core.utils.arrays import Bools, Floats, Ints

type DispersionMode = str | float  # "gene", "shared", "cluster", or a fixed dispersion


@dataclass(frozen=True)
class ComponentParameters:
    """The mean and the dispersion of each cluster and feature of one block."""

    mean: Floats  # (clusters, features): the expected value at exposure 1, which for counts is the rate
    dispersion: Floats  # (clusters, features), or (1, features) if shared by clusters: φ, or a Gaussian's variance
    leverage: Floats  # (clusters, features): 1 / the counts or cells that estimated the mean; 0 for a fixed mean

    def select_features(self, features: Bools | Ints | slice) -> ComponentParameters:
        """Return the parameters of `features`, in that order."""
        return ComponentParameters(self.mean[:, features], self.dispersion[:, features], self.leverage[:, features])

    def select_clusters(self, clusters: Ints) -> ComponentParameters:
        """Return the parameters of `clusters`, in that order."""
        dispersion = self.dispersion[clusters] if len(self.dispersion) > 1 else self.dispersion
        return ComponentParameters(self.mean[clusters], dispersion, self.leverage[clusters])
