"""The four headline figures. A target counts as met only with samples enough to show it."""

import math
from fractions import Fraction

from timetravel.conf.health import HealthConfig
from timetravel.formats.measures import RESTORE, RESTORE_FAILED, SAVE, SAVE_FAILED
from timetravel.formats.wording import counted

from .figures import Figures
from .names import CONFLICT, SIZE, WRITTEN
from .verdicts import State, Verdict, percent, seconds, volume

_SAVES_NEEDED = 100


def objectives(figures: Figures, config: HealthConfig) -> list[Verdict]:
    return [judge(figures, config) for judge in (_latency, _restores, _growth, _conflicts)]


def _nothing(verb: str) -> str:
    return f"No checkpoint was {verb} through timetravel in this period."


def _state(crossed: bool, samples: int, needed: int) -> State:
    if not samples:
        return State.UNMEASURED
    return State.CROSSED if crossed else State.FEW if samples < needed else State.MET


def _needs(state: State, needed: int) -> str:
    return f" A verdict needs {needed:,}." * (state == State.FEW)


def _rate(bad: int, samples: int, allowed: Fraction) -> tuple[State, str]:
    """A small sample crosses only if the missing ones could not make up for it."""
    needed = math.ceil(1 / allowed)
    state = _state(bad >= allowed * max(samples, needed), samples, needed)
    return state, _needs(state, needed)


def _latency(figures: Figures, config: HealthConfig) -> Verdict:
    saves, failed = figures.tally(SAVE), figures.tally(SAVE_FAILED).count
    # A save that failed was not persisted in time either.
    samples = saves.count + failed
    late = samples - saves.under(config.save_ms / 1000)
    state = _state(late * 100 > max(samples, _SAVES_NEEDED), samples, _SAVES_NEEDED)
    p99, detail = saves.quantile(99), _nothing("saved")
    if samples:
        detail = f"{counted(samples, 'save')}: {late - failed:,} slow, {failed:,} failed."
        detail += _needs(state, _SAVES_NEEDED)
    elif reports := [s.report["p99_ms"] for s in figures.sources if s.report.get("calls")]:
        detail += f" A mirror last reported a p99 of {max(reports):.1f} ms over all kinds of call."
    return Verdict(
        "save_ms",
        "Checkpoint persistence latency",
        state,
        p99 and round(p99 * 1000, 3),
        seconds(p99) if p99 else "",
        f"p99 under {config.save_ms:g} ms",
        detail,
    )


def _restores(figures: Figures, config: HealthConfig) -> Verdict:
    good, bad = figures.tally(RESTORE).count, figures.tally(RESTORE_FAILED).count
    total = good + bad
    state, needs = _rate(bad, total, 1 - Fraction(str(config.restore_percent)) / 100)
    detail = f"{counted(total, 'restore')}, {bad:,} failed.{needs}"
    return Verdict(
        "restore_percent",
        "Restore success rate",
        state,
        good / total * 100 if total else None,
        percent(good, total) if total else "",
        f"above {config.restore_percent}%",
        detail if total else _nothing("restored"),
    )


def _growth(figures: Figures, config: HealthConfig) -> Verdict:
    sizes, growth, value = figures.sampled(SIZE), figures.growth, None
    state, detail = State.FEW, f"The archive holds {volume(sum(sizes))}."
    if growth and growth.before:
        value = growth.per_day / growth.before * 100
    if not sizes:
        state, detail = State.UNMEASURED, "No source's size has been counted yet."
    elif growth is None:
        detail += " A verdict needs a day of samples."
    elif value is None or growth.before < config.growth_from_mb * 10**6:
        detail += f" Growth is judged from {config.growth_from_mb:g} MB."
    else:
        state = State.CROSSED if value >= config.growth_percent else State.MET
        change = "gains" if growth.per_day >= 0 else "loses"
        detail += f" It {change} {volume(abs(growth.per_day))} a day."
    shown = "" if value is None else f"{value:+,.1f}% a day"
    target = f"under {config.growth_percent:g}% a day"
    return Verdict("growth_percent", "Storage growth", state, value, shown, target, detail)


def _conflicts(figures: Figures, config: HealthConfig) -> Verdict:
    total, bad = figures.tally(WRITTEN).count, figures.tally(CONFLICT).count
    state, needs = _rate(bad, total, Fraction(str(config.conflict_percent)) / 100)
    detail = f"{counted(total, 'checkpoint')}, {bad:,} in conflict.{needs}"
    return Verdict(
        "conflict_percent",
        "Concurrent write conflicts",
        state,
        bad / total * 100 if total else None,
        percent(bad, total) if total else "",
        f"under {config.conflict_percent:g}%",
        detail if total else _nothing("saved"),
    )
