"""Fills api.rst with the names in reference.md, and shows each as its source is written."""

import ast
import inspect
import re
import textwrap
from pathlib import Path

from docutils import nodes
from sphinx import addnodes

REFERENCE = Path(__file__).parents[1] / "reference.md"

#: Users get the objects of other classes from a function, so their constructors are not shown.
CONSTRUCTED_BY_USERS = {"FreezeCallback", "FreezeSchedule", "Rotation"}

#: An alias has no docstring.
SELECTOR = """\
.. py:type:: Selector

   Whatever picks parts of a model, such as a path, a pattern, a class, a module or a list of
   these. :doc:`selectors` has every form.
"""


def read_groups():
    """For each row of the table in reference.md, the title of a page, its file and its names."""
    rows = re.findall(r"^\| \[(.+)\]\((\w+)\.md\) \|(.+)\|$", REFERENCE.read_text("utf-8"), re.M)
    return [(title, page, re.findall(r"`([\w.]+)`", names)) for title, page, names in rows]


def directive_for(name):
    if name == "Selector":
        return SELECTOR
    if name.rpartition(".")[2].islower():
        return f".. autofunction:: freezable.{name}\n"
    return f".. autoclass:: freezable.{name}\n   :members:\n"


def add_sections(app, docname, source):
    if docname != "docs/api":
        return
    app.env.note_dependency(REFERENCE)
    parts = [source[0]]
    for title, page, names in read_groups():
        parts.append(f"{title}\n{'-' * len(title)}\n\nIn the manual: :doc:`{page}`.\n")
        parts.extend(directive_for(name) for name in names)
    source[0] = "\n".join(parts)


def signature_as_written(app, what, name, value, options, signature, returns):
    """At run time, an annotation has its aliases spelled out and its classes' private paths."""
    if what == "class" and value.__name__ in CONSTRUCTED_BY_USERS:
        function = value.__init__
    elif what in ("function", "method"):
        function = value
    elif what == "class" and signature:
        return "", None
    else:
        return None

    definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    if what != "function":
        del definition.args.args[0]  # self
    arguments = f"({ast.unparse(definition.args)})"
    if what == "class":
        return arguments, None
    if isinstance(definition.returns, ast.Constant):  # None, or a name in quotes
        return arguments, str(definition.returns.value)
    return arguments, ast.unparse(definition.returns)


def allow_suffixes(app, what, name, value, options, lines):
    """reStructuredText ends no code span before a letter, as in "`Rotation`s", unless escaped."""

    def escape(span):
        code, suffix = span.groups()
        return f"{code}\\ {suffix}" if suffix else code

    lines[:] = re.sub(r"(`+[^`]+`+)(\w*)", escape, "\n".join(lines)).split("\n")


def link_names(app, doctree):
    """In both references, make each public name in a code span a link to its entry."""
    if app.env.docname not in ("docs/api", "docs/reference"):
        return
    public = {name for _, _, names in read_groups() for name in names}
    for code in list(doctree.findall(nodes.literal)):
        name = code.astext().removeprefix("freezable.").removesuffix("()")
        if name in public and not isinstance(code.parent, addnodes.pending_xref):
            link = addnodes.pending_xref(
                "", code.deepcopy(), refdomain="py", reftype="obj", reftarget=f"freezable.{name}"
            )
            link["refwarn"] = True
            code.replace_self(link)


def name_modules(app, domain, kind, content):
    """Tell the two `FreezeCallback`s apart in the page's contents, by their modules."""
    signature = content.parent[0]
    module = signature.get("module") or ""
    if module.startswith("freezable.") and not signature["class"]:
        signature["_toc_name"] = f"{module.removeprefix('freezable.')}.{signature['_toc_name']}"


def setup(app):
    app.connect("object-description-transform", name_modules)
    app.connect("source-read", add_sections)
    app.connect("autodoc-process-signature", signature_as_written)
    app.connect("autodoc-process-docstring", allow_suffixes)
    app.connect("doctree-read", link_names)
