"""How Sphinx builds the site. Run `make docs`."""

import inspect

import metrix

project = html_title = "metrix"
html_theme = "furo"
html_show_copyright = False
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
smartquotes = False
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


def _constructor(app, what, name, cls, *_):
    """Sphinx would show the signature of `EvalMetric.__new__`, which takes anything."""
    if what == "class" and issubclass(cls, metrix.EvalMetric):
        _, *given = inspect.signature(cls.__init__).parameters.values()
        return str(inspect.Signature([x.replace(annotation=x.empty) for x in given])), None
    return None


def setup(app):
    app.connect("autodoc-process-signature", _constructor)
