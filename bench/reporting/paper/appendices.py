"""Appendices that another command has written, such as `bench.analyze masking`: a .tex file and its figure."""

import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from bench.core.errors import BadInput
from bench.core.files import atomic_write, write_text
from bench.reporting.paper.config import PaperConfig

FILES = ("appendix-{}.tex", "appendix-{}.pdf")


@dataclass(frozen=True)
class Appendix:
    name: str
    source: Path

    @property
    def files(self) -> list[Path]:
        """Its .tex file, and the PDF of the same stem if it includes that."""
        has_figure = self.source.is_file() and self._inclusion.search(self._text())
        return [self.source, self.source.with_suffix(".pdf")] if has_figure else [self.source]

    @property
    def missing(self) -> str | None:
        """A message that says how to make it, unless all its files are there."""
        for file in self.files:
            if not file.is_file():
                return (
                    f"The appendix {self.name} needs {os.path.relpath(file)}: once its runs are trained, make it with "
                    f"python -m bench.analyze masking RUN... --out {shlex.quote(os.path.relpath(file.parent))}"
                )
        return None

    def copy_to(self, out: Path) -> None:
        """Write appendix-NAME.tex and its figure, which LaTeX finds from the folder above `out`."""
        text_file, figure_file = (out / pattern.format(self.name) for pattern in FILES)
        if self.missing:
            write_text(text_file, "\\fbox{missing}\n", durable=False)
            return
        text = self._inclusion.sub(lambda found: f"{found[1]}{{{out.name}/{figure_file.name}}}", self._text())
        write_text(text_file, text, durable=False)
        for figure in self.files[1:]:
            with atomic_write(figure_file, durable=False) as file:
                file.write(figure.read_bytes())

    @property
    def _inclusion(self) -> re.Pattern[str]:
        return re.compile(rf"(\\includegraphics(?:\[[^]]*\])?)\{{{re.escape(self.source.stem)}\.pdf\}}")

    def _text(self) -> str:
        try:
            return self.source.read_text("utf-8")
        except UnicodeDecodeError:
            raise BadInput(f"the appendix {self.source} is not UTF-8 text: save it as that") from None


def find_appendices(config: PaperConfig, out: Path) -> list[Appendix]:
    """Return a paper's appendices. Links in their paths are kept, so that the supplement has them in the same place."""
    appendices = []
    for name, path in config.common.appendices.items():
        source = Path(os.path.normpath(config.folder / Path(path).expanduser()))
        if source.parent.resolve() == out.resolve() and source.match(FILES[0].format("*")):
            raise BadInput(f"{config.file}: appendices.{name} names a copy that each build deletes: name the original")
        appendices.append(Appendix(name, source))
    return appendices
