"""`python -m benches.blowup`. Exits with 1 if it was cut short or any request failed."""

import sys
from collections.abc import Sequence

from benches.blowup import options, page, run, summary
from benches.blowup.results import Results
from benches.common.errors import BenchError
from harness.process import ProcessError


def main(arguments: Sequence[str]) -> str | None:
    """Returns what went wrong, if anything did."""
    chosen, results, problem = options.parse(arguments), None, None
    failed_before = 0
    try:
        if chosen.report:
            results = Results(chosen.out)
            problem = None if results.sections else f"{chosen.out} has no results"
        else:
            run.prepare(chosen, arguments)
            results = Results.for_writing(chosen.out)
            failed_before = _failures(results)
            run.run(chosen, arguments, results)
    except (BenchError, ProcessError, OSError) as error:
        problem = str(error)
    except KeyboardInterrupt:
        problem = f"interrupted; to resume, run it again with --out {chosen.out}"
    if results is not None and (summaries := summary.summarize(results.sections)):
        print(f"\n{summary.as_text(summaries)}\n")
        print(f"Report: {page.write(summaries, results.folder)}, from results.json beside it")
        if failed := _failures(results) - failed_before:
            problem = problem or f"failed requests: {failed}"
    return problem and f"blowup: {problem}"


def _failures(results: Results) -> int:
    return sum(batch.failed for section in results.sections for batch in section.batches)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
