"""Regenerate the reference outputs of glmGamPoi and DESeq2 on pbmc700. Needs R with DESeq2 and glmGamPoi."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np

import umifit as uf
from umifit_testing.support import REFERENCE_OUTPUTS_DIRECTORY

SCRIPT = """
read_matrix <- function(name) t(as.matrix(read.table(file.path(commandArgs(TRUE)[1], name))))
write_table <- function(table, name) {
    write.csv(format(table, digits = 15, trim = TRUE), name, row.names = FALSE, quote = FALSE)
}
counts <- read_matrix("pbmc700")
library_size <- c(read_matrix("library_size"))
size_factors <- library_size / mean(library_size)
fit <- glmGamPoi::glm_gp(counts, size_factors = size_factors, overdispersion_shrinkage = FALSE,
                         do_cox_reid_adjustment = FALSE)
mean <- rowMeans(fit$Mu) / mean(size_factors)
write_table(data.frame(mean = mean, dispersion = fit$overdispersions), "glmgampoi_pbmc700.csv")
estimate_factors <- function(counts, type) {
    data <- DESeq2::DESeqDataSetFromMatrix(counts, data.frame(row.names = seq_len(ncol(counts))), ~1)
    DESeq2::sizeFactors(DESeq2::estimateSizeFactors(data, type = type))
}
write_table(data.frame(poscounts = estimate_factors(counts[, 1:100], "poscounts"),
                       ratio = estimate_factors(counts[, 1:100] + 1, "ratio")), "deseq2_pbmc700.csv")
"""

if __name__ == "__main__":
    adata = uf.datasets.pbmc700()
    with tempfile.TemporaryDirectory() as directory:
        np.savetxt(Path(directory, "pbmc700"), adata.X.toarray(), fmt="%d")
        np.savetxt(Path(directory, "library_size"), adata.obs["n_counts"], fmt="%d")
        Path(directory, "script.R").write_text(SCRIPT)
        subprocess.run(["Rscript", Path(directory, "script.R"), directory], check=True, cwd=REFERENCE_OUTPUTS_DIRECTORY)
