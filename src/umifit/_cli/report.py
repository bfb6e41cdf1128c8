"""The HTML report of `umifit fit`: one file, with no scripts and no external resources."""

import base64
from html import escape
from importlib.metadata import version
from pathlib import Path

import pandas as pd

from .analysis import FALSE_DISCOVERY_RATE
from .figures import CAPTIONS
from .gene_table import IDENTIFIER_COLUMNS

_WORST_GENE_COUNT = 20
_NUMBER_HEADERS = {
    "nb_mean": "Mean",
    "nb_dispersion": "Dispersion",
    "nb_residual_variance": "Residual variance",
    "nb_zeros_pvalue": "Zeros p",
    "nb_tail_pvalue": "Tail p",
    "nb_depth_pvalue": "Library size p",
    "nb_fit_padj": "Adjusted p",
}
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2127; background: #fff; max-width: 68rem; margin: 2rem auto;
       padding: 0 1rem; }
h1, dd { overflow-wrap: anywhere; }
h2 { font-size: 1.2rem; margin: 2.2rem 0 0.3rem; padding-top: 0.8rem; border-top: 1px solid #d5dae0; }
dl { display: grid; grid-template-columns: max-content 1fr; gap: 0.2rem 1.5rem; }
dt { font-weight: 600; }
dd { margin: 0; }
img { max-width: 100%; max-height: 30rem; }
img[id^="diagnostics"] { max-height: none; }
.table { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: 0.15rem 0.8rem; text-align: right; border-bottom: 1px solid #e6e9ed; }
.name { text-align: left; }
footer { margin-top: 2rem; color: #59636e; }
"""


def write_report(
    path: Path, dataset_name: str, summary: dict[str, str], figure_paths: dict[str, Path], genes: pd.DataFrame
) -> None:
    """Write the `summary`, the figures and the worst-fitting of `genes` to `path`."""
    title = escape(f"umifit: {dataset_name}")
    summary_items = "\n".join(f"<dt>{escape(label)}</dt><dd>{escape(text)}</dd>" for label, text in summary.items())
    figures = "\n".join(_render_figure(name, figure_path) for name, figure_path in figure_paths.items())
    document = f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>{_STYLE}</style>
</head>
<body>
<h1>{title}</h1>
<dl>
{summary_items}
</dl>
{figures}
<h2>Genes that fit worst</h2>
{_render_worst_genes(genes)}
<footer>umifit {version("umifit")}. The results for all genes are in genes.csv.</footer>
</body>
</html>
"""
    path.write_text(document, encoding="utf-8", errors="xmlcharrefreplace")


def _render_figure(name: str, path: Path) -> str:
    """Return the HTML of the caption `CAPTIONS[name]`, with the PNG file `path` embedded."""
    caption = CAPTIONS[name]
    title = escape(caption.title)
    data = base64.b64encode(path.read_bytes()).decode()
    image = f'<img id="{name}" alt="{title}" src="data:image/png;base64,{data}">'
    return f"<h2>{title}</h2>\n<p>{escape(caption.explanation)}</p>\n{image}"


def _render_worst_genes(genes: pd.DataFrame) -> str:
    """Return an HTML table of the rows of `genes` with the smallest `nb_fit_pvalue`, with its explanation."""
    tested_genes = genes.dropna(subset="nb_fit_pvalue")
    if tested_genes.empty:
        return "<p>No gene has enough counts for a test of fit.</p>"
    # P-values that underflow are tied.
    ranked_genes = tested_genes.sort_values(["nb_fit_pvalue", "nb_residual_variance"], ascending=[True, False])
    name_headers = {"gene": "Gene"} | {name: name for name in IDENTIFIER_COLUMNS if name in genes}
    header_cells = [f'<th class="name">{header}</th>' for header in name_headers.values()]
    header_cells += [f"<th>{header}</th>" for header in _NUMBER_HEADERS.values()]
    rows = [f"<tr>{''.join(header_cells)}</tr>"]
    for gene in ranked_genes.head(_WORST_GENE_COUNT).to_dict("records"):
        cells = [f'<td class="name">{escape(str(gene[name]))}</td>' for name in name_headers]
        cells += [f"<td>{_format_number(gene[name])}</td>" for name in _NUMBER_HEADERS]
        rows.append(f"<tr>{''.join(cells)}</tr>")
    explanation = (
        "The smallest p-values in the negative binomial's test of fit, which rejects the model where the adjusted "
        f"p-value is below {FALSE_DISCOVERY_RATE}. It combines two-sided tests of the zeros, the upper tail and a "
        "trend with library size; the columns for zeros and the tail test only for an excess. Markers of cell types "
        "often rank first."
    )
    return f'<p>{explanation}</p>\n<div class="table"><table>\n{"\n".join(rows)}\n</table></div>'


def _format_number(value: float) -> str:
    """Format `value` to three significant digits, or as a dash if it is missing."""
    return "–" if pd.isna(value) else f"{value:.3g}"
