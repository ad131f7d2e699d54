"""What `make docs` needs beyond mkdocs.yml: files from outside docs/, and the public names.

Links are written as they work in the repository. A file outside docs/ that a page links to, such
as an example, becomes a page of the site, and the link is pointed at that page.
"""

import os
import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File, InclusionLevel

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
RELATIVE_LINK = re.compile(r"(?<=\]\()(?!\w+:)[\w./-]+(?=[)#])")


def place_of(path):
    """Where a file of the repository is among the site's sources."""
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS)
    return Path(f"{path.relative_to(ROOT)}".removesuffix(".md") + ".md")


def source_of(page):
    return DOCS / page.src_uri if (DOCS / page.src_uri).exists() else ROOT / page.src_uri


def on_files(files, config):
    linked = {
        (page.parent / link).resolve()
        for page in [*DOCS.rglob("*.md"), ROOT / "CONTRIBUTING.md"]
        for link in RELATIVE_LINK.findall(page.read_text("utf-8"))
    }
    for path in sorted(linked):
        if path.is_file() and not path.is_relative_to(DOCS):
            text = path.read_text("utf-8")
            if path.suffix != ".md":
                text = f"# `{path.relative_to(ROOT)}`\n\n````{path.suffix[1:]}\n{text}````\n"
            name, inclusion = place_of(path).as_posix(), InclusionLevel.NOT_IN_NAV
            files.append(File.generated(config, name, content=text, inclusion=inclusion))


def on_page_markdown(markdown, page, **_):
    def relinked(link):
        target = (source_of(page.file).parent / link[0]).resolve()
        if not target.is_file():
            return link[0]  # for MkDocs to report
        return os.path.relpath(place_of(target), Path(page.file.src_uri).parent)

    return RELATIVE_LINK.sub(relinked, markdown)


class PublicNames(griffe.Extension):
    """Has mkdocstrings see the names as `import fedweave` does."""

    def __init__(self, internal):
        self.internal = internal

    def on_class(self, *, cls, **_):
        """Members are deleted, since a re-exported class does not keep their `public` flags."""
        text = cls.docstring.value if cls.docstring else ""
        if text:
            cls.docstring.parsed  # noqa: B018  It is cached, with the types of the fields.
        for name, member in [*cls.members.items()]:
            if not member.is_alias and not self.is_shown(member, text):
                cls.del_member(name)

    def is_shown(self, member, class_docstring):
        """A field is described by its class, and an override by the method that it overrides."""
        if member.name == "__init__":  # unless users are given such objects, and never build one
            required = [each.name for each in member.parameters if each.required]
            return all(f"{name}:" in class_docstring for name in required[1:])
        if member.is_special and member.name not in ("__call__", "__getitem__"):
            return False
        return member.has_docstring and member.name not in self.internal

    def on_function(self, *, func, **_):
        for name in [each.name for each in func.parameters if each.name.startswith("_")]:
            del func.parameters[name]

    def on_package(self, *, pkg, **_):
        # Griffe takes `learning.fed_avg` for the module, though the function hides it.
        for package in pkg.modules.values():
            for name in map(str, package.exports or ()):
                module = package.members[name]
                if not module.is_alias and module.is_module and name in module.members:
                    package.members[name] = griffe.Alias(name, module[name], parent=package)
