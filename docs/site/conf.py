"""Sphinx's settings, and its checks of the docstrings. `build.py` runs it."""

import inspect
import re

from docutils import nodes
from latex2mathml.converter import convert
from sphinx.util import logging
from sphinx.util.inspect import stringify_signature

import cfund
from cfund import nn

project, release = "cfund", cfund.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 4
smartquotes_action = "D"  # Dashes only: a quote may be part of a value.

default_role = "py:obj"
add_module_names = False
toc_object_entries_show_parents = "hide"
autosummary_generate = False
# The annotations name private aliases. The docstrings give the types in words.
autodoc_typehints = "none"
napoleon_google_docstring = False
napoleon_custom_sections = [("Attributes", "params_style")]  # A line may name several.
napoleon_use_param = False
napoleon_use_rtype = False

html_theme = "furo"
html_title = f"cfund {release}"
html_static_path = ["style.css"]
html_css_files = ["style.css"]
html_copy_source = html_show_copyright = False
html_math_renderer = "mathml"

_log = logging.getLogger(__name__)


def _mathml(translator, node):
    """Write an equation as MathML, which a browser shows without a script from the network."""
    is_block = isinstance(node, nodes.math_block)
    markup = convert(node.astext(), display="block" if is_block else "inline")
    translator.body.append(f'<div class="equation">{markup}</div>' if is_block else markup)
    raise nodes.SkipNode


def _link_short_name(app, env, node, text):
    """Let a docstring write `nn.fit` for `cfund.nn.fit`."""
    if node["refdomain"] == "py" and "." in node["reftarget"]:
        domain, target = env.domains["py"], f"cfund.{node['reftarget']}"
        return domain.resolve_xref(env, node["refdoc"], app.builder, "obj", target, node, text)
    return None


def _skip_member(app, what, name, member, skip, options):
    """Leave out a tuple's fields, and a layer's overrides that have a docstring of one line."""
    text = member.__doc__ or ""
    if text.startswith("Alias for field"):
        return True
    if "Module" in (options.inherited_members or ()) and hasattr(nn.Module, name):
        return None if "\n" in text and member is not getattr(nn.Module, name) else True
    return None


def _signature(app, what, name, value, options, signature, returns):
    """Show a layer's own arguments, and none for a class that only cfund makes."""
    if what != "class":
        return None
    if "Attributes\n" in value.__doc__ and "Parameters\n" not in value.__doc__:
        return "", None
    if issubclass(value, nn.Module):
        text = stringify_signature(_arguments(value), show_annotation=False)
        return re.sub(r"<class 'numpy\.(\w+)'>", r"np.\1", text), None
    return None


def _arguments(value):
    if not (inspect.isclass(value) and issubclass(value, nn.Module)):
        return inspect.signature(value)
    if value.__init__ is object.__init__:
        return inspect.Signature()
    return inspect.signature(value.__init__.__get__(value))  # __new__ takes anything.


def _check_docstring(app, what, name, value, options, lines):
    text = "\n".join(lines)
    if not text.strip():
        _log.warning(f"{name} has no docstring")
    if private := re.search(r"cfund(\.\w+)*\._[a-z]\w*", text):
        _log.warning(f"{name}'s docstring names the private {private[0]}")
    section = re.search(r"^Parameters\n-+\n(.*?)(?=^\w[\w ]*\n---|\Z)", text, re.M | re.S)
    if section and callable(value):
        taken = _arguments(value).parameters
        for line in re.findall(r"^\S[^:\n]*", section[1], re.M):
            is_open = any(one.kind is one.VAR_KEYWORD for one in taken.values())
            if not is_open and (unknown := set(re.findall(r"\w+", line)) - set(taken)):
                _log.warning(f"{name}'s docstring lists {sorted(unknown)}, which it does not take")


def setup(app):
    """Add the equations, the links and the checks to Sphinx."""
    app.add_html_math_renderer("mathml", (_mathml, None), (_mathml, None))
    app.connect("missing-reference", _link_short_name)
    app.connect("autodoc-skip-member", _skip_member)
    app.connect("autodoc-process-signature", _signature)
    # Before napoleon, which rewrites the sections.
    app.connect("autodoc-process-docstring", _check_docstring, priority=400)
