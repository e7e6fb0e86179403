"""Build the documentation into ``build/site``, and fail on a broken link or a bad docstring.

The pages are plain Markdown, so that they read well in the repository. What only Sphinx needs, the
navigation and the reference, is added to a copy of them.
"""

import importlib
import inspect
import re
import shutil
import sys
from pathlib import Path
from types import ModuleType

from sphinx.cmd.build import main as sphinx_build

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
SOURCE, SITE = ROOT / "build" / "site-source", ROOT / "build" / "site"

# Pages of docs/. One that is left out fails the build.
NAVIGATION = {
    "Guide": "guide/index guide/1-bayes guide/2-confounding guide/3-convolution guide/4-recurrence",
    "Neural networks": "nn numpy training compile onnx sequences convolution recurrent layers "
    "distributed from-pytorch signal",
    "Bayes": "bayes bayes-networks bayes-learning bayes-time",
    "Causal inference": "causal causal-studies causal-graphs causal-methods",
    "Look up": "reference ../examples/index c-library benchmarks",
    "The project": "architecture development ../CHANGELOG",
}
# The reference lists a name under the heading of its source file, or else by its kind.
HEADINGS = {
    "Layers": ("cfund.nn._layers",),
    "Losses": ("cfund.nn._losses", "cfund.nn._paired_losses"),
    "Training": ("cfund.nn._train",),
}
LANGUAGES = {".py": "python", ".c": "c", ".h": "c"}
# The members of these are not repeated under each of their subclasses.
COMMON_BASES = {
    "Module",
    "Optimizer",
    "BaseException",
    "Mapping",
    "dict",
    "float",
    "tuple",
    "object",
}


def _directive(name: str, lines: list[str]) -> str:
    return "\n".join([f"\n```{{{name}}}", *lines, "```\n"])


def _append(page: Path, text: str) -> None:
    page.write_text(page.read_text(encoding="utf-8") + text, encoding="utf-8")


def _public(module: ModuleType) -> dict[str, object]:
    """Return what `module` exports. Asking for each name runs the imports that wait for a use."""
    return {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}


def _public_modules(module: ModuleType) -> list[ModuleType]:
    found = [module]
    for name in dir(module):
        if not name.startswith("_"):
            value = getattr(module, name)
            if inspect.ismodule(value) and value.__name__ == f"{module.__name__}.{name}":
                found += _public_modules(value)
    return found


def _heading(value: object) -> str:
    for heading, sources in HEADINGS.items():
        if value.__module__.startswith(sources):
            return heading
    if inspect.isclass(value):
        return "Errors" if issubclass(value, Exception) else "Classes"
    return "Functions"


def _entry(name: str, value: object) -> str:
    if not inspect.isclass(value):
        return f".. autofunction:: {name}"
    bases = ", ".join(base.__name__ for base in value.__mro__[1:] if base.__name__ in COMMON_BASES)
    return f".. autoclass:: {name}\n   :members:\n   :inherited-members: {bases}"


def _reference_page(module: ModuleType) -> str:
    """Return reStructuredText: under each heading, a table of the names and then their entries."""
    sections = {heading: {} for heading in ["Functions", "Classes", *HEADINGS, "Errors"]}
    values = []
    for name, value in _public(module).items():
        if callable(value):
            sections[_heading(value)][name] = value
        elif not inspect.ismodule(value):
            values.append(f".. py:data:: {name}\n   :value: {value!r}")
    title = module.__name__
    parts = [f"{title}\n{'=' * len(title)}", f".. automodule:: {title}", *values]
    for heading, names in sections.items():
        if names:
            parts.append(f"{heading}\n{'-' * len(heading)}")
            parts.append("\n   ".join([".. autosummary::\n   :nosignatures:\n", *names]))
            parts += [_entry(name, value) for name, value in names.items()]
    return "\n\n".join(parts) + "\n"


def _write_reference() -> None:
    folder, index = SOURCE / "docs" / "reference", SOURCE / "docs" / "reference.md"
    folder.mkdir()
    pages = []
    for module in _public_modules(importlib.import_module("cfund")):
        (folder / f"{module.__name__}.rst").write_text(_reference_page(module), encoding="utf-8")
        pages.append(f"reference/{module.__name__}")
    linked = re.sub(r"^\| (`cfund[\w.]*`)", r"| {mod}\1", index.read_text("utf-8"), flags=re.M)
    index.write_text(linked + _directive("toctree", [":hidden:", *pages]), encoding="utf-8")


def _summary(path: Path) -> str:
    """Return the first sentence of the docstring or the comment that opens a file."""
    found = re.search(r"\w.*?\.(?=\s|\")", path.read_text(encoding="utf-8"), re.DOTALL)
    return " ".join(found[0].replace("\n *", "").split()) if found else ""


def _show_source(path: Path) -> Path:
    """Write a page that shows a file of the repository, or lists a folder's, and return it."""
    name = path.relative_to(ROOT)
    title = "Examples" if name == Path("examples") else name.as_posix()
    if path.is_dir():
        page, body = SOURCE / name / "index.md", "| File | What it is |\n|---|---|\n"
        for file in sorted(path.glob("[!.]*.*")):
            body += f"| [{file.name}]({_show_source(file).name}) | {_summary(file)} |\n"
    else:
        page, language = SOURCE / f"{name}.md", LANGUAGES.get(path.suffix, "text")
        body = f"````{language}\n{path.read_text(encoding='utf-8')}````\n"
    page.parent.mkdir(parents=True, exist_ok=True)
    page.write_text(f"---\norphan: true\n---\n# {title}\n\n{body}", encoding="utf-8")
    return page


def _copy_page(original: Path, copy: Path) -> None:
    """Copy a page, and point each of its links into the source at a page that shows the target."""

    def link(match: re.Match[str]) -> str:
        target = (original.parent / match[1]).resolve()
        if target == ROOT / "README.md":
            return "](/index.md"
        if target.exists() and target.suffix not in (".md", ".png"):
            return f"](/{_show_source(target).relative_to(SOURCE).as_posix()}"
        return match[0]

    text = re.sub(r"\]\(([\w./-]+)(?=[#)])", link, original.read_text(encoding="utf-8"))
    copy.write_text(text, encoding="utf-8")


def _copy_pages() -> None:
    shutil.copytree(ROOT / "docs", SOURCE / "docs", ignore=shutil.ignore_patterns("site"))
    for page in [*ROOT.glob("docs/**/*.md"), ROOT / "CHANGELOG.md"]:
        _copy_page(page, SOURCE / page.relative_to(ROOT))
    _copy_page(ROOT / "README.md", SOURCE / "index.md")
    _show_source(ROOT / "examples")
    for caption, pages in NAVIGATION.items():
        entries = [f"docs/{page}" for page in pages.split()]
        toctree = _directive("toctree", [":hidden:", f":caption: {caption}", *entries])
        _append(SOURCE / "index.md", toctree)


if __name__ == "__main__":
    for folder in (SOURCE, SITE):
        shutil.rmtree(folder, ignore_errors=True)
    _copy_pages()
    _write_reference()
    options = [
        "--quiet",
        "--fail-on-warning",
        "--conf-dir",
        HERE,
        "--doctree-dir",
        SOURCE / ".cache",
    ]
    sys.exit(sphinx_build([str(word) for word in [*options, SOURCE, SITE]]))
