"""The figures in Prometheus's text format.

Counters come from the archive, so any process serves the same ones, and a restart resets none.
"""

from collections import defaultdict
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from timetravel.accounts.masking import masked_text
from timetravel.archive.rollups import tally_of
from timetravel.formats import measures
from timetravel.formats.measures import Tally
from timetravel.models import Run, Source, Survey
from timetravel.runs.cluster import processes

from . import collector
from .figures import Figures
from .thresholds import ThresholdState, check_thresholds, workers_by_queue

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_CALLS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_NODES = (0.01, 0.1, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_PEOPLE = (10, 60, 300, 600, 1500, 3000, 6000, 15_000, 30_000, 80_000, 250_000, 600_000)
_HISTOGRAMS = {
    measures.SAVE: ("checkpoint_save_seconds", "Time to persist a checkpoint.", _CALLS),
    measures.RESTORE: ("checkpoint_restore_seconds", "Time to restore a checkpoint.", _CALLS),
    collector.DECISION: ("time_to_decision_seconds", "From a question to its decision.", _PEOPLE),
    collector.NODE_TIME: ("node_seconds", "Time of the steps in which a node ran.", _NODES),
}
_COUNTERS = {
    measures.SAVE_FAILED: ("checkpoint_save_failures", "Saves that raised."),
    measures.RESTORE_FAILED: ("checkpoint_restore_failures", "Restores that raised."),
    collector.WRITTEN: ("checkpoints_written", "Checkpoints that timetravel saved or mirrored."),
    collector.CONFLICT: ("write_conflicts", "Those of them that raced another writer's."),
    collector.RUN: ("runs", "Live runs, by how they ended."),
    collector.NODE_ERROR: ("node_errors", "Errors that a node raised."),
}
_SYNC_LAG = "Since the archive was known to hold all of the store."
_GAUGES = {
    collector.SIZE: ("archive_bytes", "Stored size of the source's threads."),
    collector.LARGEST: ("largest_thread_bytes", "Stored size of its largest thread."),
    collector.FAILING: ("source_failing", "1 if the last sync of the store failed, and else 0."),
    collector.SYNC_LAG: ("sync_lag_seconds", _SYNC_LAG),
    collector.REVIEWS: ("reviews_waiting", "Reviews that wait for a reviewer."),
    collector.REVIEW_AGE: ("oldest_review_seconds", "Age of the oldest waiting review."),
    collector.RUNS: ("runs_queued", "Live runs that have not been taken up."),
    collector.RUN_WAIT: ("oldest_queued_run_seconds", "Age of the oldest queued run."),
}
_LABELS = {
    collector.RUN: ["outcome"],
    collector.NODE_TIME: ["node"],
    collector.NODE_ERROR: ["node"],
}
# A counter starts at zero once its measure is being taken, or a rate would miss its first step.
_BEGINS_WITH = {
    measures.SAVE: measures.SAVE_FAILED,
    measures.RESTORE: measures.RESTORE_FAILED,
    collector.WRITTEN: collector.CONFLICT,
    collector.NODE_TIME: collector.NODE_ERROR,
}
_SAMPLED = (collector.SIZE, collector.LARGEST)
_OUTCOMES = [status for status in Run.Status.values if status not in Run.ACTIVE]


def _label(text: str, source: Source) -> str:
    return masked_text(text, source).encode(errors="backslashreplace").decode()


class ArchiveMetrics(Collector):
    def __init__(self, figures: Figures) -> None:
        self.each = [(source, figures.of(source)) for source in figures.sources]

    def collect(self) -> Iterator[Metric]:
        yield from self._events()
        for measure, (name, text) in _GAUGES.items():
            gauge = GaugeMetricFamily(f"timetravel_{name}", text, labels=["source"])
            for source, own in self.each:
                for level in (own.sampled if measure in _SAMPLED else own.level)(measure):
                    gauge.add_metric([source.name], level)
            yield gauge
        yield from self._thresholds()
        workers = GaugeMetricFamily("timetravel_workers", "Workers alive.", labels=["queue"])
        for queue, alive in workers_by_queue(processes()).items():
            workers.add_metric([queue], alive)
        yield workers
        counted = GaugeMetricFamily(
            "timetravel_counted_timestamp_seconds", "When threads and runs were last counted."
        )
        if ended_at := Survey.objects.values_list("ended_at", flat=True).first():
            counted.add_metric([], ended_at.timestamp())
        yield counted

    def _events(self) -> Iterator[Metric]:
        series: dict[str, dict[tuple[str, ...], Tally]] = defaultdict(lambda: defaultdict(Tally))
        for source, own in self.each:
            series[collector.RUN] |= {(source.name, outcome): Tally() for outcome in _OUTCOMES}
            for bucket in own.totals:
                labels: tuple[str, ...] = (source.name,)
                if bucket.measure in _LABELS:
                    labels += (_label(bucket.label, source),)
                series[bucket.measure][labels].add(tally_of(bucket))
                if bucket.measure in _BEGINS_WITH:
                    series[_BEGINS_WITH[bucket.measure]].setdefault(labels, Tally())
        for measure, (name, text, edges) in _HISTOGRAMS.items():
            keys = ["source", *_LABELS.get(measure, ())]
            histogram = HistogramMetricFamily(f"timetravel_{name}", text, labels=keys)
            for labels, tally in series[measure].items():
                under = [(str(float(edge)), tally.under(edge)) for edge in edges]
                histogram.add_metric(labels, [*under, ("+Inf", tally.count)], tally.total)
            yield histogram
        for measure, (name, text) in _COUNTERS.items():
            keys = ["source", *_LABELS.get(measure, ())]
            counter = CounterMetricFamily(f"timetravel_{name}", text, labels=keys)
            for labels, tally in series[measure].items():
                counter.add_metric(labels, tally.count)
            yield counter

    def _thresholds(self) -> Iterator[Metric]:
        growth = GaugeMetricFamily(
            "timetravel_archive_daily_growth_ratio", "Storage growth in a day.", labels=["source"]
        )
        crossed = GaugeMetricFamily(
            "timetravel_threshold_crossed",
            "1 if crossed and 0 if met. It is absent where neither can be told.",
            labels=["source", "figure"],
        )
        for source, own in self.each:
            for result in check_thresholds(own):
                if result.state in (ThresholdState.MET, ThresholdState.CROSSED):
                    crossed.add_metric(
                        [source.name, result.name], result.state == ThresholdState.CROSSED
                    )
                if result.name == "growth_percent" and result.value is not None:
                    growth.add_metric([source.name], result.value / 100)
        yield from (growth, crossed)
