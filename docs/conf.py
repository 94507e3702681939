"""The manual as a site, with search and an API reference. From the top of a clone:

    pip install ".[docs]" && sphinx-build -W -c docs . build/site

The source folder is the whole project, so that the pages link to each other and to the README by
the same relative paths as on a code host.
"""

import importlib
import shutil
import sys
from pathlib import Path

DOCS = Path(__file__).parent
sys.path[:0] = [str(DOCS / "_sphinx"), str(DOCS.parent)]  # the clone, not an installed copy

project = "freezable"
release = importlib.import_module("freezable").__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "api", "source_pages"]

root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md", "docs/*.rst"]
exclude_patterns = [".*", "build"]
myst_heading_anchors = 6
smartquotes = False  # quoted text is often a selector, which readers copy

default_role = "code"  # the docstrings put code between single backticks
autodoc_default_options = {"exclude-members": "train"}  # its docstring is torch's
autodoc_inherit_docstrings = False
autodoc_typehints = "none"  # `api` takes each signature from the source
autodoc_mock_imports = ["lightning", "transformers"]
napoleon_numpy_docstring = False
napoleon_use_ivar = True
napoleon_use_rtype = False
maximum_signature_line_length = 80
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"freezable {release}"
html_copy_source = False
html_show_copyright = False
html_static_path = ["_sphinx/site.css"]
html_css_files = ["site.css"]


def add_navigation(app, docname, source):
    """Give the README the table of contents, which a code host would show as raw text."""
    if docname == root_doc:
        navigation = (DOCS / "_sphinx" / "navigation.rst").read_text("utf-8")
        source[0] += f"\n```{{eval-rst}}\n{navigation}```\n"


def add_front_page(app, exception):
    """A web server looks for `index.html`."""
    if exception is None and app.builder.name == "html":
        shutil.copyfile(app.outdir / "README.html", app.outdir / "index.html")


def setup(app):
    app.connect("source-read", add_navigation)
    app.connect("build-finished", add_front_page)
