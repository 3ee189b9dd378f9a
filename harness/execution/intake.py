"""The one way in for what a cell says. Secrets are masked here, before any text is cut or read."""

from functools import cache

from harness.agent.protocol import Output, Stamped
from harness.execution.streams import OnEvent
from harness.util.masking import mask, masked

# The other fields hold ids and paths, by which tests are run again. They are masked when stored.
_PROSE = {
    *("message", "details", "origin", "errors", "reason", "skipped_subtests", "properties"),
    *("line", "values", "table", "detail", "processes", "children"),
}
_MAX_HELD = 1 << 16


class Intake:
    """Holds back an unfinished line of output until it ends, or another kind of event comes."""

    def __init__(self, on_event: OnEvent) -> None:
        self._on_event = on_event
        self._held: dict[tuple[int, int | None], tuple[str, float]] = {}

    def feed(self, stamped: Stamped) -> None:
        event, node, time = stamped
        if type(event) is Output:
            self._print(event, node, time)
            return
        if self._held:
            self.flush(getattr(event, "process_index", None))
        for name in _prose_among(event._fields):
            if (text := getattr(event, name)) and (safe := masked(text)) is not text:
                event = event._replace(**{name: safe})
                stamped = Stamped(event, node, time)
        self._on_event(stamped)

    def flush(self, process_index: int | None = None) -> None:
        """Pass on the unfinished line of this process, or else those of all."""
        for node, index in list(self._held):
            if process_index in (None, index):
                text, time = self._held.pop((node, index))
                self._on_event(Stamped(Output(index, mask(text)), node, time))

    def _print(self, event: Output, node: int, time: float) -> None:
        held, _ = self._held.pop((node, event.process_index), ("", 0))
        text = held + event.text
        end = text.rfind("\n") + 1
        if len(text) - end > _MAX_HELD:
            end = len(text)
        if text[end:]:
            self._held[node, event.process_index] = text[end:], time
        if end:
            self._on_event(Stamped(Output(event.process_index, mask(text[:end])), node, time))


@cache
def _prose_among(fields: tuple[str, ...]) -> list[str]:
    return [name for name in fields if name in _PROSE]
