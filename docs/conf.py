"""`make docs`: the README, the manual and the API reference as one site."""

import gradkernels

project, release = "gradkernels", gradkernels.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "README"
include_patterns = ["README.md", "CONTRIBUTING.md", "CHANGELOG.md", "docs/*"]
exclude_patterns = [".venv", "build"]
html_theme, html_show_copyright = "furo", False

myst_heading_anchors = 3
default_role = "literal"
autodoc_default_options = {"members": True}
autodoc_typehints = "none"  # The annotations name private types, and the docstrings say more.

_CONTENTS = "\n```{toctree}\n:hidden:\n:glob:\n\ndocs/*\nCONTRIBUTING\nCHANGELOG\n```\n"


def _add_contents(app: object, name: str, source: list[str]) -> None:
    """The README stays plain Markdown."""
    if name == root_doc:
        source[0] += _CONTENTS


def setup(app) -> None:
    app.connect("source-read", _add_contents)
