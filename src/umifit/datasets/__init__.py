"""Real count data, and simulated counts annotated with their true parameters."""

from ._fluctuation import simulate_fluctuation
from ._mixture import simulate_mixture
from ._real import luria1943, pbmc3k, pbmc700
from ._simulated import simulate_nb, simulate_telegraph
from ._studies import simulate_citeseq, simulate_experiment

__all__ = [
    "luria1943",
    "pbmc3k",
    "pbmc700",
    "simulate_citeseq",
    "simulate_experiment",
    "simulate_fluctuation",
    "simulate_mixture",
    "simulate_nb",
    "simulate_telegraph",
]
