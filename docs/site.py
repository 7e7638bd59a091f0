"""A MkDocs hook that lays the site out like the repository, so that one link serves both."""

from pathlib import Path

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
SHOWN = (
    "*.md", "docs/**/*.md", "docs/images/*", "benchmarks/results/*.*", "experiments/results/*.png", "examples/*.py",
    "notebooks/*.ipynb",
)  # fmt: skip


def on_files(files, config):
    theme = [file for file in files if file.src_dir != config.docs_dir]
    paths = [path.relative_to(ROOT).as_posix() for pattern in SHOWN for path in ROOT.glob(pattern)]
    return Files(theme + [File(path, str(ROOT), config.site_dir, config.use_directory_urls) for path in paths])
