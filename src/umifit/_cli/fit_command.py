"""The options and steps of `umifit fit`."""

import argparse
from pathlib import Path

from .analysis import CELL_TYPE_COLUMNS, find_cell_type_column, fit_models, summarize_fits, summarize_input
from .counts import check_layer, select_raw_counts
from .figures import CAPTIONS, save_figures
from .gene_table import create_gene_table, write_gene_table
from .h5ad_writer import write_h5ad
from .inputs import get_dataset_name, open_input
from .outputs import check_output_paths, stage_outputs
from .report import write_report

SUMMARY = "fit count models to each gene, and report how well they fit"
DESCRIPTION = (
    "Compute size factors, fit Poisson, negative binomial and telegraph models to each gene, and test the fits. "
    "Writes report.html, genes.csv, the figures and <name>_umifit.h5ad."
)
_GENE_TABLE_NAME = "genes.csv"
_REPORT_NAME = "report.html"


def configure_parser(parser: argparse.ArgumentParser) -> None:
    """Add the subcommand's arguments to `parser`, and its function as `run`."""
    parser.add_argument(
        "path",
        nargs="?",
        type=Path,
        metavar="PATH",
        help="raw counts: h5ad, Zarr, 10x .h5, a 10x matrix directory, or a .csv or .tsv table, gzipped or not "
        "(default: an example of 700 blood cells)",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("umifit_results"),
        metavar="DIR",
        help="the output directory (default: %(default)s)",
    )
    matrix_options = parser.add_mutually_exclusive_group()
    matrix_options.add_argument("--layer", metavar="NAME", help="read the counts from this layer instead of X")
    matrix_options.add_argument("--raw", action="store_true", help="read the counts from .raw, as in CELLxGENE files")
    parser.add_argument("--rows", choices=("cells", "genes"), help="what the rows of a table are; required for tables")
    parser.add_argument(
        "--cell-type",
        metavar="COLUMN",
        help="the .obs column of cell types; bursts are fitted in the most frequent type "
        f"(default: the first of {', '.join(CELL_TYPE_COLUMNS)} that has labels)",
    )
    parser.add_argument("--equal-exposures", action="store_true", help="use no size factors, as for smFISH")
    parser.set_defaults(run=run_fit)


def run_fit(arguments: argparse.Namespace) -> None:
    """Read the input, fit the models, and write all output files or none."""
    dataset_name = get_dataset_name(arguments.path)
    h5ad_name = f"{dataset_name}_umifit.h5ad"
    output_names = [h5ad_name, _GENE_TABLE_NAME, _REPORT_NAME, *(f"{name}.png" for name in CAPTIONS)]
    check_output_paths(arguments.out, output_names, arguments.path)

    with open_input(arguments.path, arguments.rows) as adata:
        layer = arguments.layer
        if arguments.raw:
            adata, layer = select_raw_counts(adata)
        check_layer(adata, layer)
        cell_type_column = find_cell_type_column(adata, arguments.cell_type)
        input_summary = summarize_input(adata, layer, from_raw=arguments.raw, equal_exposures=arguments.equal_exposures)
        _print_summary(input_summary)

        with stage_outputs(arguments.out, output_names) as staging_directory:
            fit_models(
                adata, layer, cell_type_column, from_raw=arguments.raw, equal_exposures=arguments.equal_exposures
            )
            fit_summary = summarize_fits(adata, cell_type_column)
            _print_summary(fit_summary)
            figure_paths = save_figures(
                adata, staging_directory, cell_type_column, equal_exposures=arguments.equal_exposures
            )
            genes = create_gene_table(adata)
            write_gene_table(genes, staging_directory / _GENE_TABLE_NAME)
            summary = input_summary | fit_summary
            write_report(staging_directory / _REPORT_NAME, dataset_name, summary, figure_paths, genes)
            write_h5ad(adata, staging_directory / h5ad_name)

    print(f"Wrote {h5ad_name}, {_GENE_TABLE_NAME} and {len(figure_paths)} figures. Open {arguments.out / _REPORT_NAME}")


def _print_summary(summary: dict[str, str]) -> None:
    """Print each entry of `summary` as a line `label: text`."""
    for label, text in summary.items():
        print(f"{label}: {text}", flush=True)
