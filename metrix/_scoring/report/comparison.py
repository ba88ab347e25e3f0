"""The result of `compare` for several candidates."""

from collections.abc import Iterator, Mapping
from typing import Literal

from metrix._scoring.report.leaderboard import Leaderboard
from metrix._scoring.report.report import Report, content, json_text
from metrix._statistics.verdict import Budget
from metrix._util import checks
from metrix._util.files import PathLike, written

FORMAT, VERSION = "metrix.comparison", 1


class Comparison(Mapping[str, Report]):
    """A `Report` for each candidate's name. It prints as one table, with the best quality first.

    Example:
        >>> import numpy as np
        >>> import metrix
        >>> weight = np.random.default_rng(0).normal(size=(8, 4)).astype("float32")
        >>> def rounded_to(dtype):
        ...     narrow = weight.astype(dtype)
        ...     return lambda x: x @ narrow
        >>> x = np.random.default_rng(1).normal(size=(500, 8)).astype("float32")
        >>> candidates = {"half": rounded_to("float16"), "whole": rounded_to("int8")}
        >>> table = metrix.compare(lambda x: x @ weight, candidates, [x])
        >>> table["half"].agreement
        1.0
        >>> table.best(max_drop=0.02, by="size", metric="agreement")
        'half'
    """

    def __init__(self, reports: Mapping[str, Report]) -> None:
        self._reports = dict(reports)

    def best(
        self,
        max_drop: Budget | None = None,
        by: Literal["speed", "size"] = "speed",
        metric: str | None = None,
    ) -> str | None:
        """Choose among the candidates whose verdict is "pass".

        Among many, one might pass by luck. Each is therefore judged on a wider interval than its
        own report's, so that a false pass is as rare as for one candidate.

        Args:
            max_drop: as for `Report.verdict`.
            by: "speed" for the fastest of them, or "size" for the smallest. The fastest may still
                be slower than the baseline, as its report's `speedup` tells.
            metric: as for `Report.verdict`.

        Returns:
            The candidate's name, or None if none passes.

        Raises:
            ValueError: as for `Report.verdict`, or if several pass and the size or the speed of one
                of them is not known.
        """
        checks.choice("by", by, ("speed", "size"))
        board = Leaderboard(self, max_drop, metric, must_judge=True)
        if unknown := board.unmeasured(by):
            raise ValueError(
                f"the {by} of {unknown[0]!r} could not be measured, so the candidates that pass "
                f"can't be ordered by it; choose among {', '.join(map(repr, board.passing))}"
            )
        return board.best(by)

    def to_json(
        self,
        path: PathLike | None = None,
        *,
        max_drop: Budget | None = None,
        metric: str | None = None,
    ) -> str:
        """The comparison as strict JSON, which holds each candidate's report.

        Args:
            path: if given, the text is also written there.
            max_drop: as for `Report.verdict`. With this or `metric`, the JSON holds the verdicts
                and the best candidate by size and by speed.
            metric: as for `Report.verdict`.
        """
        board = Leaderboard(self, max_drop, metric)
        verdicts = board.verdicts
        fields = {
            "format": FORMAT,
            "version": VERSION,
            "best": {by: board.best(by) for by in ("size", "speed")} if verdicts else None,
            "candidates": {name: content(it, verdicts.get(name)) for name, it in self.items()},
        }
        return json_text(fields, path)

    def to_html(
        self,
        path: PathLike | None = None,
        *,
        max_drop: Budget | None = None,
        metric: str | None = None,
    ) -> str:
        """The text of one self-contained page, with charts of quality against size and speed.

        Args:
            path: if given, the page is also written there.
            max_drop: as for `Report.verdict`. With this or `metric`, the page shows the verdicts.
            metric: as for `Report.verdict`.
        """
        return written(Leaderboard(self, max_drop, metric).to_html(), path)

    def to_markdown(
        self,
        path: PathLike | None = None,
        *,
        max_drop: Budget | None = None,
        metric: str | None = None,
    ) -> str:
        """The table as Markdown, for a model card or a pull request.

        Args:
            path: if given, the text is also written there.
            max_drop: as for `Report.verdict`. With this or `metric`, the text has the verdicts.
            metric: as for `Report.verdict`.
        """
        return written(Leaderboard(self, max_drop, metric).to_markdown(), path)

    def __getitem__(self, name: str) -> Report:
        if name not in self._reports:
            raise KeyError(f"no candidate is named {name!r}; choose from {list(self)}")
        return self._reports[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._reports)

    def __len__(self) -> int:
        return len(self._reports)

    def __repr__(self) -> str:
        return f"<Comparison of {', '.join(map(repr, self))}>"

    def __str__(self) -> str:
        return str(Leaderboard(self))
