"""A build's progress, as the number of its steps that are done."""

from ...model.measure import Measure, Unit
from ...model.report import Reporter


class StepCounter(Reporter):
    """Whatever a step reports becomes a detail of the whole build's measure."""

    def __init__(self, reporter: Reporter, name: str, total: int) -> None:
        self._reporter = reporter
        self._measure = Measure(f"building {name}", 0, total, Unit.STEPS)

    def begin_step(self, text: str) -> None:
        self._measure = self._measure._replace(detail=text)
        self.progress(None)

    def end_step(self) -> None:
        self._measure = self._measure._replace(done=self._measure.done + 1, detail="")
        self.progress(None)

    def notice(self, text: str) -> None:
        self._reporter.notice(text)

    def progress(self, text: str | None) -> None:
        self._reporter.measure(self._measure._replace(detail=text or self._measure.detail))
