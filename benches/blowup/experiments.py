"""The experiments, by name."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from benches.blowup import components, controlled, interference, load, overflow, published, replay
from benches.blowup.findings import Findings
from benches.blowup.options import Options
from benches.blowup.records import Section
from benches.blowup.rounds import Round


class Experiment(Protocol):
    @property
    def SETTINGS(self) -> Sequence[str]:
        """The experiment's own options, which a resumed run must repeat."""

    def plan(self, options: Options) -> Iterator[Round]: ...

    def findings(self, section: Section) -> Findings: ...


SERVED: dict[str, Experiment] = {
    "published": published,
    "controlled": controlled,
    "interference": interference,
    "load": load,
    "replay": replay,
    "overflow": overflow,
}
"""The experiments that need a server."""

FINDINGS: dict[str, Callable[[Section], Findings]] = {
    "components": components.findings,
    **{name: experiment.findings for name, experiment in SERVED.items()},
}
