"""A MkDocs hook that gives the site the repository's own layout, so that one relative link works in both."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, set_exclusions

ROOT = Path(__file__).parent.parent
PAGES_AND_WHAT_THEY_LINK_TO = (
    "README.md",
    "CHANGELOG.md",
    "CONTRIBUTING.md",
    "CITATION.cff",
    "docs/*.md",
    "docs/site.css",
    "docs/examples/*.*",
    "docs/examples/paper/*.*",
    "methods/*.py",
    "results/reference/**/*.md",
    "results/reference/**/*.png",
    "slurm/*",
    "tests/golden/README.md",
)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Return the theme's files, and the repository's in place of those that MkDocs found in docs/."""
    theme = [file for file in files if file.src_dir != config.docs_dir]
    paths = [path.relative_to(ROOT) for pattern in PAGES_AND_WHAT_THEY_LINK_TO for path in ROOT.glob(pattern)]
    own = [File(path.as_posix(), str(ROOT), config.site_dir, config.use_directory_urls) for path in paths]
    set_exclusions(own, config)
    return Files([*theme, *own])
