"""The survey of a table whose rows are at the sites. It has a manifest of its own."""

from collections.abc import Callable, Sequence
from typing import Any

import fedweave as fw
from fedweave.data import ClientData
from fedweave.deploy.coordinator.backend import Coordinator
from fedweave.deploy.site.tables import LABELS, NUMBERS
from fedweave.tabular import survey
from fedweave.tabular.survey import BATCH, LABEL_BATCH, Facts, Survey

_ATTEMPTS = 3  # of each statistic, over restarts

Offering = Callable[[list[Any], list[Any], int], None]


class SiteSurvey(Survey):
    """Its programs cannot depend on an answer, since all are approved before the first.

    `answers` is what the sites said. A resumed run gives it back, and they are not asked again.
    """

    def __init__(
        self,
        sample: ClientData,
        coordinator: Coordinator,
        sites: list[str],
        labelled: list[str],
        offer: Offering,
        answers: bytes | None,
    ) -> None:
        super().__init__(sample)
        self._coordinator, self._sites, self._labelled, self._offer = (
            coordinator,
            sites,
            labelled,
            offer,
        )
        stored = fw.compiler.decode_value(answers) if answers else fw.Struct()
        self._found = {name: stored[name] for name in dir(stored)}
        self._statistics: dict[str, tuple[Any, Any]] = {}

    @property
    def answers(self) -> bytes:
        return fw.compiler.encode_value(self._found)

    def _summary(self, names: Sequence[str]) -> Any:
        self._names = names
        return self._asked(NUMBERS)

    def _counts(self, name: str, facts: Facts) -> Any:
        return self._asked(LABELS + name)

    def _asked(self, source: str) -> Any:
        if source not in self._found:
            if not self._statistics:
                self._begin()
            statistic, cohort = self._statistics[source]
            with fw.using(self._coordinator):
                self._found[source] = statistic(cohort)
        return self._found[source]

    def _begin(self) -> None:
        def cohort(source: str, batch_type: Any, size: int) -> Any:
            return self._coordinator.data(batch_type, source).select(self._sites).batches(size)

        numbers, labels = survey.numbers_of(self.data, self._names).batch_type, {"labels": "str[?]"}
        counting = fw.analytics.heavy_hitters(
            labels, capacity=survey.MOST_DISTINCT, max_bytes=survey.LONGEST_LABEL
        )
        self._statistics[NUMBERS] = fw.analytics.summary(numbers), cohort(NUMBERS, numbers, BATCH)
        for source in (LABELS + name for name in self._labelled):
            self._statistics[source] = counting, cohort(source, labels, LABEL_BATCH)
        programs, cohorts = zip(*self._statistics.values(), strict=True)
        self._offer([*dict.fromkeys(programs)], [*cohorts], _ATTEMPTS * len(cohorts))
