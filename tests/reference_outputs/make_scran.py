"""Regenerate scran's pooled size factors of pbmc700. Needs R with scran."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np

import umifit as uf
from umifit_testing.support import REFERENCE_OUTPUTS_DIRECTORY

SCRIPT = """
directory <- commandArgs(TRUE)[1]
counts <- t(as.matrix(read.table(file.path(directory, "counts"))))
cluster <- scan(file.path(directory, "cluster"), quiet = TRUE)
estimate_factors <- function(...) signif(scran::calculateSumFactors(counts, min.mean = 0.1, ...), 9)
table <- data.frame(cluster, clustered = estimate_factors(clusters = cluster),
                    round_robin = estimate_factors(max.cluster.size = 300))
write.csv(table, "scran_pbmc700.csv", row.names = FALSE, quote = FALSE)
"""

if __name__ == "__main__":
    adata = uf.datasets.pbmc700()
    cell_types = adata.obs["cell_type"]
    clusters = (cell_types == "Dendritic") + 2 * (cell_types == "CD14+ Monocyte")
    with tempfile.TemporaryDirectory() as directory:
        np.savetxt(Path(directory, "counts"), adata.X.toarray(), fmt="%d")
        np.savetxt(Path(directory, "cluster"), clusters, fmt="%d")
        Path(directory, "script.R").write_text(SCRIPT)
        subprocess.run(["Rscript", Path(directory, "script.R"), directory], check=True, cwd=REFERENCE_OUTPUTS_DIRECTORY)
