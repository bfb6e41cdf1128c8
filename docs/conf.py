"""Settings of the manual. Its source folder is the repository's root, so links work in plain Markdown too."""

import os
import subprocess
import sys
from importlib import metadata

project = "umifit"
release = metadata.version(project)
author = "The umifit developers"
copyright = "2027, the umifit developers"

include_patterns = ["*.md", "docs/*.md", "tutorials/*.ipynb"]
exclude_patterns = [".*", "build", "README.md"]
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx.ext.viewcode"]
html_theme = "furo"
html_title = project
myst_heading_anchors = 3

default_role = "literal"
nitpicky = True
nitpick_ignore = [("py:mod", "scipy.stats")]  # links to other manuals would need the network
autodoc_default_options = {"members": True}
autodoc_typehints = "none"
napoleon_custom_sections = ["Returns"]  # as prose, not as a list of types
napoleon_use_param = False  # which would repeat the text that several arguments share
toc_object_entries_show_parents = "hide"

nb_execution_mode = "force"
nb_execution_in_temp = True
nb_execution_raise_on_error = True
nb_execution_timeout = 600
nb_merge_streams = True

# The tutorials' kernels inherit these.
os.environ["TQDM_DISABLE"] = "1"
os.environ["PYTHONWARNINGS"] = "ignore:IProgress not found"  # umap's, about progress bars

# umap's first import compiles for up to a minute. Let that happen beside the tutorials that come before its own.
subprocess.Popen([sys.executable, "-c", "import umap"])
