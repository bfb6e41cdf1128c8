"""Regenerate the reference outputs for differential expression. Needs R with DESeq and DESeq2, and the real data."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np

from umifit_testing.support import REFERENCE_OUTPUTS_DIRECTORY, read_dataset

SCRIPT = """
read_table <- function(name) read.csv(file.path(commandArgs(TRUE)[1], name), row.names = 1, stringsAsFactors = TRUE)
write_results <- function(name, mask, ...) {
    table <- data.frame(position = seq_along(mask) - 1, ...)[which(mask), ]
    write.csv(table, gzfile(paste0(name, ".csv.gz")), row.names = FALSE, quote = FALSE)
}
flag_significant <- function(padj, alpha) as.integer(!is.na(padj) & padj < alpha)
run_deseq2 <- function(name, design, test, reference) {
    data <- DESeq2::DESeqDataSetFromMatrix(t(read_table(name)), read_table(paste0(name, "_obs")), design)
    wald <- DESeq2::results(DESeq2::DESeq(data, quiet = TRUE), c("condition", test, reference), alpha = 0.05)
    lrt <- DESeq2::DESeq(data, "LRT", reduced = update(design, ~ . - condition), quiet = TRUE)
    write_results(paste0("deseq2_", name), wald$baseMean > 10, log2FoldChange = round(wald$log2FoldChange, 4),
                  wald = flag_significant(wald$padj, 0.05),
                  lrt = flag_significant(DESeq2::results(lrt, alpha = 0.05)$padj, 0.05))
}
run_deseq2("pasilla", ~ condition, "treated", "untreated")
run_deseq2("monocytes", ~ donor + condition, "stim", "ctrl")
suppressMessages(library(DESeq))
data <- estimateSizeFactors(newCountDataSet(t(read_table("tagseq")), read_table("tagseq_obs")$condition))
data <- estimateDispersions(data, method = "per-condition", sharingMode = "fit-only", fitType = "local")
test <- nbinomTest(data, "N", "T")
write_results("deseq_tagseq", test$padj < 0.2, pvalue = signif(test$pval, 4),
              called = flag_significant(test$padj, 0.1))
"""


def write_inputs(directory, name, counts, obs):
    """Write `counts` and `obs` as CSV files `name` and `<name>_obs`, prefixing numeric labels so R reads factors."""
    counts.astype(np.int64).to_csv(Path(directory, name))
    obs.astype(str).map(lambda label: f"d{label}" if label.isdigit() else label).to_csv(Path(directory, f"{name}_obs"))


if __name__ == "__main__":
    pasilla = read_dataset("bulk_pasilla")
    tagseq = read_dataset("bulk_tagseq")
    tagseq = tagseq[tagseq.obs_names != "T1a"]
    kang = read_dataset("kang_8v8")
    monocytes = kang[kang.obs["cell_type"] == "CD14+ Monocytes"]
    sample = monocytes.obs["sample"].astype(str)
    with tempfile.TemporaryDirectory() as directory:
        write_inputs(directory, "pasilla", pasilla.to_df(), pasilla.obs)
        write_inputs(directory, "tagseq", tagseq.to_df(), tagseq.obs)
        write_inputs(
            directory,
            "monocytes",
            monocytes.to_df().groupby(sample).sum(),
            monocytes.obs[["donor", "condition"]].groupby(sample).first(),
        )
        Path(directory, "script.R").write_text(SCRIPT)
        subprocess.run(["Rscript", Path(directory, "script.R"), directory], check=True, cwd=REFERENCE_OUTPUTS_DIRECTORY)
