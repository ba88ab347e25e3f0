"""How Sphinx builds the site. Run `make docs`."""

project = html_title = "metrix"
html_theme = "furo"
html_show_copyright = False
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 3
toc_object_entries_show_parents = "hide"

# Docstrings put code between single backticks, as Markdown does.
default_role = "literal"
napoleon_use_ivar = True
autodoc_mock_imports = ["keras", "lightning"]  # They take long to import.
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
# What all metrics share is described once, on the pages of these classes.
_BASES = "EvalMetric Pure Metric CompositeEvalMetric Callback Mapping tuple BaseException"
autodoc_default_options = {"members": True, "inherited-members": ",".join(_BASES.split())}
