"""The figures of daily operation. Most have no threshold until one is set."""

from timetravel import conf
from timetravel.access.masking import masked_text
from timetravel.conf.health import HealthConfig
from timetravel.formats.wording import counted, duration
from timetravel.models import Run

from . import names
from .figures import Figures
from .objectives import objectives
from .verdicts import Show, State, Verdict, number, seconds, volume

FAILURES = (Run.Status.FAILED, Run.Status.TIMED_OUT, Run.Status.UNKNOWN)
# A histogram gives an edge that the figure is under, so reaching the threshold is not crossing it.
_EDGES = ("time_to_decision", "node_time")


def verdicts_on(figures: Figures) -> list[Verdict]:
    config = conf.current().health
    return objectives(figures, config) + _signals(figures, config)


def _wait(value: float) -> str:
    return duration(value) if value else "none"


def _signals(figures: Figures, config: HealthConfig) -> list[Verdict]:
    def judge(name: str, title: str, value: float | None, show: Show, detail: str = "") -> Verdict:
        limit, state = getattr(config, name), State.UNJUDGED
        if value is None:
            state = State.UNMEASURED
        elif limit:
            crossed = value > limit if name in _EDGES else value >= limit
            state = State.CROSSED if crossed else State.MET
        shown, target = "" if value is None else show(value), f"under {show(limit)}" * bool(limit)
        return Verdict(name, title, state, value, shown, target, detail)

    def worst(measure: str) -> float | None:
        return max(figures.level(measure), default=None)

    def within(value: float) -> float | None:
        return value if figures.sources else None

    lag, decisions = worst(names.SYNC_LAG), figures.tally(names.DECISION)
    unsynced = "No attached store is being synced." * (lag is None)
    attached = figures.level(names.FAILING)
    unread = sum(attached) if attached else None
    troubles = [f"The source {each} {each.trouble}." for each in figures.sources if each.error]
    depth, queued = (int(sum(figures.level(name))) for name in (names.REVIEWS, names.RUNS))
    decided = f"{counted(decisions.count, 'decision')} in this period."
    if decisions.count >= 10 and (tail := decisions.quantile(90)):
        decided += f" Nine in ten took under {seconds(tail)}."
    outcomes = {name: tally.count for name, tally in sorted(figures.by_label(names.RUN).items())}
    ended = ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in outcomes.items())
    failed = sum(outcomes.get(name, 0) for name in FAILURES)
    nodes = figures.nodes
    errors = sum(node.errors for node in nodes)
    failing = f"Most in {masked_text(nodes[0].name)}." if errors else ""
    timed = [(p95, node.name) for node in nodes if (p95 := node.time.quantile(95))]
    slowest, slow = max(timed, default=(None, ""))
    slow = f"It is {masked_text(slow)}." if slow else "No step was timed."
    largest = max((size / 10**6 for size in figures.sampled(names.LARGEST)), default=None)
    return [
        judge("failing_sources", "Failing sources", unread, number, " ".join(troubles)),
        judge("sync_lag", "Sync lag", lag, _wait, unsynced),
        judge("queue_depth", "Reviews waiting", within(depth), number),
        judge("queue_age", "Oldest waiting review", worst(names.REVIEW_AGE), _wait),
        judge("time_to_decision", "Time to decision", decisions.quantile(50), seconds, decided),
        judge("run_wait", "Oldest queued run", worst(names.RUN_WAIT), _wait, f"{queued:,} queued."),
        judge("failed_runs", "Failed runs", within(failed), number, f"{ended or 'No run ended'}."),
        judge("node_errors", "Node errors", within(errors), number, failing),
        judge("node_time", "Slowest node", slowest, seconds, slow),
        judge("thread_mb", "Largest thread", largest, lambda mb: volume(mb * 10**6)),
    ]
