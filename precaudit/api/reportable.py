"""What every result can do: show itself in a notebook, and write a report."""

import os
from typing import Any

from precaudit.records.collector import collector_paused
from precaudit.report import files
from precaudit.report.document import Page
from precaudit.report.progress import waiting


class Reportable:
    def _page(self) -> Page:
        raise NotImplementedError

    @collector_paused()
    def write_report(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained file. Its extension picks the format: `.html`, `.md` or `.json`.

        >>> import pathlib, tempfile, torch, precaudit
        >>> with precaudit.trace(quiet=True) as run:
        ...     y = torch.tensor([12.0], dtype=torch.float16).exp()  # fp16 ends at 65504
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "report.html")
        ...     run.write_report(path)
        ...     "overflow" in path.read_text(encoding="utf-8")
        True
        """
        result: Any = self
        with waiting("writing the report"):
            files.write_report(path, self._page, result.to_dict)

    @collector_paused()
    def _repr_html_(self) -> str | None:
        from precaudit.report.html import as_frame  # jinja2 is needed only here

        return as_frame(self._page(), repr(self))
