"""Runs an experiment's rounds. The arms take turns, and a finished round is not run again."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tqdm import tqdm

from benches.blowup.fleet import Fleet
from benches.blowup.prompts import Prompts
from benches.blowup.records import ABANDONED, Batch, Section
from benches.blowup.results import Results
from benches.blowup.target import Target
from benches.common.sampling import rotated, wait_for_quiet


@dataclass(frozen=True)
class Turn:
    """One arm's part in a round."""

    target: Target
    prompts: Prompts
    facts: dict[str, float]
    """The facts of the section that this round belongs to."""
    wait_for_idle: Callable[[], None]
    """Waits until the stores have ended and vLLM's workers have stopped polling."""


@dataclass(frozen=True)
class Round:
    name: str
    """Batches are compared with those of the other arms in the round of the same name."""
    arms: Sequence[str]
    run: Callable[[Turn], Iterator[Batch]]


def remaining(section: Section, rounds: Sequence[Round], arms: Sequence[str]) -> list[Round]:
    """The rounds that are left to run.

    A round that lacks any of `arms` is run again in full, so that the batches that it compares are
    close in time.
    """
    cut = (Round(r.name, [arm for arm in r.arms if arm in arms], r.run) for r in rounds)
    return [r for r in cut if any((r.name, arm) not in section.finished for arm in r.arms)]


def run(
    rounds: Sequence[Round], section: Section, results: Results, fleet: Fleet, prompts: Prompts
) -> None:
    def wait_for_idle() -> None:
        if fleet.cpu_users:
            wait_for_quiet(fleet.cpu_users)

    title, turns = f"{section.model}: {section.experiment}", sum(len(r.arms) for r in rounds)
    section.cut_short = True
    with tqdm(total=turns, desc=title, unit="turn") as progress:
        for index, round_ in enumerate(rounds):
            for arm in rotated(round_.arms, index):
                _discard(section, round_.name, arm)
                progress.set_postfix_str(f"{round_.name}, {arm}")
                wait_for_idle()
                for batch in round_.run(
                    Turn(fleet.targets[arm], prompts, section.facts, wait_for_idle)
                ):
                    batch.round = round_.name
                    section.batches.append(batch)
                    results.save()
                    progress.set_postfix_str(f"{round_.name}, {arm}: {batch.case} done")
                section.finished.append((round_.name, arm))
                results.save()
                progress.update()
    section.cut_short = False
    results.save()


def _discard(section: Section, name: str, arm: str) -> None:
    """Drops an earlier attempt's batches, except those with failures, which must stay counted."""
    section.finished = [turn for turn in section.finished if turn != (name, arm)]
    section.batches = [b for b in section.batches if (b.round, b.arm) != (name, arm) or b.failed]
    for batch in section.batches:
        if (batch.round, batch.arm) == (name, arm):
            batch.case = ABANDONED
