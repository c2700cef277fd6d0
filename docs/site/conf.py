"""How Sphinx builds the manual's Markdown files into a site. Its source folder is the repository's root."""

project = "json-regress"
extensions = ["myst_parser"]
root_doc = "docs/site/index"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md", "docs/site/index.rst"]
html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 4
# Some links lead to folders of the repository, which are no pages. The tests check every link.
suppress_warnings = ["myst.xref_missing", "misc.highlighting_failure"]
