"""Gives the site a page for each source file and folder that the manual links to.

A code host shows such files. Left alone, MyST would offer a file for download and refuse a folder.
"""

from html import escape
from pathlib import Path

from docutils import nodes
from sphinx import addnodes

ROOT = Path(__file__).resolve().parents[2]
LEXERS = {".py": "python", ".toml": "toml", ".yaml": "yaml", ".txt": "text"}


def has_page(path):
    if path.is_dir():
        return path.name != "__pycache__"
    return path.is_file() and path.suffix in LEXERS


def page_of(path):
    name = path.relative_to(ROOT).as_posix()
    return f"{name}/index" if path.is_dir() else name


def is_markdown_link(node):
    if isinstance(node, addnodes.pending_xref):
        return node["reftype"] == "myst" and node["refdomain"] != "doc"
    return isinstance(node, addnodes.download_reference)


def redirect_links(app, doctree):
    """A link to a path that does not exist is left to MyST, which reports it."""
    docname = app.env.docname
    linked = app.env.metadata[docname]["linked_sources"] = []
    for link in list(doctree.findall(is_markdown_link)):
        path = ((ROOT / docname).parent / link["reftarget"]).resolve()
        if has_page(path):
            linked.append(path)
            address = app.builder.get_relative_uri(docname, page_of(path))
            link.replace_self(nodes.reference("", "", *link.children, refuri=address))


def pages_for(app, path):
    """The page of a file, or those of a folder and of all that is in it."""
    page = page_of(path)
    if path.is_dir():
        items = []
        for child in sorted(filter(has_page, path.iterdir())):
            yield from pages_for(app, child)
            address = app.builder.get_relative_uri(page, page_of(child))
            items.append(f'<li><a href="{address}">{escape(child.name)}</a></li>')
        body = f"<ul>{''.join(items)}</ul>"
    else:
        body = app.builder.highlighter.highlight_block(path.read_text("utf-8"), LEXERS[path.suffix])
    title = escape(path.relative_to(ROOT).as_posix())
    yield page, {"title": title, "body": f"<h1>{title}</h1>{body}"}, "page.html"


def collect_pages(app):
    linked = set()
    for metadata in app.env.metadata.values():
        linked.update(metadata.get("linked_sources", ()))
    for path in sorted(linked):
        yield from pages_for(app, path)


def setup(app):
    app.connect("doctree-read", redirect_links, priority=400)  # before downloads are collected
    app.connect("html-collect-pages", collect_pages)
