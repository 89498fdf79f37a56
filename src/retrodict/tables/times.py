"""Dates, clock times and durations as a number of units from an origin."""

import datetime as dt
import re
from collections.abc import Collection
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from retrodict.errors import ProblemError, did_you_mean
from retrodict.tables.cells import is_missing

Moment = dt.datetime | dt.timedelta  # A time with no date is the time since midnight.

_UNITS = {
    ("millisecond", "ms"): 1e-3,
    ("second", "s", "sec"): 1.0,
    ("minute", "min"): 60.0,
    ("hour", "h", "hr"): 3600.0,
    ("day", "d"): 86400.0,
    ("week",): 7 * 86400.0,
    ("year", "yr"): 365.25 * 86400.0,
}
_SECONDS = {name: size for names, size in _UNITS.items() for name in (*names, names[0] + "s")}
_CLOCK = re.compile(
    r"(?P<sign>-)?(?P<h>\d{1,6}):(?P<m>[0-5]\d)(?::(?P<s>[0-5]\d(?:[.,]\d+)?))?\s*(?P<half>[ap]m)?"
    r"\s*(?P<zone>z|utc|gmt|[-+](?:[01]\d|2[0-3])(?::?[0-5]\d)?)?$",
    re.IGNORECASE,
)
_FINE = re.compile(r":\d\d[.,]\d{6}(\d+)")
_DATE_THEN_CLOCK = re.compile(r"(.*?)(?:[\sT,]+(\d\d?:\d\d.*))?", re.DOTALL)
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\W+", re.IGNORECASE)
_DIGIT_ORDERS = [
    *(mark.join(("%Y", "%m", "%d")) for mark in "-/."),
    *(mark.join((*order, y)) for mark in "/-" for order in (("%d", "%m"), ("%m", "%d")) for y in ("%Y", "%y")),
    *("%d.%m.%Y", "%d.%m.%y", "%y-%m-%d", "%Y-%m"),
]
_NAMED_ORDERS = [
    order.replace("%b", month)
    for month in ("%b", "%B")
    for order in ("%d %b %Y", "%d-%b-%Y", "%d-%b-%y", "%d %b %y", "%b %d, %Y", "%b %d %Y", "%b %Y", "%Y-%b-%d")
]
_ADVICE = 'Correct it, or say how it is written, as in format = "%d/%m/%Y %H:%M"'


class UnreadableTime(Exception):
    """Holds a cell, and what is wrong with it."""


def _strptime(text: str, format: str) -> dt.datetime | None:
    try:
        return dt.datetime.strptime(text, format)
    except (ValueError, re.error):
        return None


def _iso(text: str) -> dt.datetime | None:
    try:
        return dt.datetime.fromisoformat(text) if re.match(r"\d{4}-\d\d-\d\d([T ]|$)|\d{8}(T|$)", text) else None
    except ValueError:
        return None


def _clock(text: str) -> tuple[dt.timedelta, dt.tzinfo | None] | None:
    match = _CLOCK.match(text)
    if not match or (match["half"] and int(match["h"]) > 12):
        return None
    hours = int(match["h"]) % 12 + 12 * (match["half"].lower() == "pm") if match["half"] else int(match["h"])
    seconds = float((match["s"] or "0")[:9].replace(",", "."))
    time = dt.timedelta(hours=hours, minutes=int(match["m"]), seconds=seconds)
    zone = match["zone"] and (_iso("2000-01-01T00:00" + ("Z" if match["zone"].isalpha() else match["zone"])))
    return -time if match["sign"] else time, zone.tzinfo if zone else None


def _dates(cell_of: dict[str, str]) -> tuple[dict[str, dt.datetime], str]:
    """Read dates in the one order of day, month and year that fits them all. `cell_of` gives each one's cell."""
    readings: dict[str, dict[str, dt.datetime]] = {order: {} for order in (*_DIGIT_ORDERS, *_NAMED_ORDERS)}
    certain = {}
    for text, cell in cell_of.items():
        if date := _iso(text):
            certain[text] = date
            continue
        for order in list(readings):
            if date := _strptime(text, order):
                readings[order][text] = date
            else:
                del readings[order]
        if not readings and re.fullmatch(r"\d{1,5}([.,]\d+)?", cell):
            raise UnreadableTime(cell, "is a number, not a date. Use it as it is, or format the cells as dates")
        if not readings:
            raise UnreadableTime(cell, f"is not a date or time, or not written like those above it. {_ADVICE}")
    (order, dates), *others = readings.items()
    for other_order, other_dates in others:
        for text, date in dates.items():
            if other_dates[text] != date:
                clock = " %H:%M:%S"[: 3 + 3 * cell_of[text].count(":")] if ":" in cell_of[text] else ""
                raise UnreadableTime(
                    cell_of[text],
                    f"is ambiguous: it could be {date:%d %B %Y} or {other_dates[text]:%d %B %Y}. "
                    f'Say which with format = "{order}{clock}" or format = "{other_order}{clock}"',
                )
    return dates | certain, f"dates written as {order}" if dates else "dates"


def _moments(cells: Collection[str]) -> tuple[dict[str, Moment], str]:
    """Each cell's moment, and what kind they are."""
    if _clock(next(iter(cells))):
        return {cell: _time_alone(cell) for cell in cells}, "times in hours:minutes[:seconds]"
    moments: dict[str, Moment] = {cell: moment for cell in cells if (moment := _iso(cell))}
    parts = {
        cell: match.groups()
        for cell in cells
        if cell not in moments and (match := _DATE_THEN_CLOCK.fullmatch(_WEEKDAY.sub("", cell[:100])))
    }
    first_cells: dict[str, str] = {}
    for cell, (date, _) in parts.items():
        first_cells.setdefault(date, cell)
    dates, kind = _dates(first_cells)
    for cell, (date, time) in parts.items():
        clock = _clock(time or "0:00")
        if not clock or clock[0] > dt.timedelta(days=1) or dates[date].year == dt.MAXYEAR:
            raise UnreadableTime(cell, f"is not a valid date and time. {_ADVICE}")
        moments[cell] = dates[date].replace(tzinfo=clock[1]) + clock[0]
    return moments, kind


def _time_alone(cell: str) -> dt.timedelta:
    clock = _clock(cell)
    if not clock or clock[1]:
        raise UnreadableTime(cell, f"is not a time such as 14:30:00. {_ADVICE}")
    if cell.count(":") == 1 and clock[0] > dt.timedelta(days=1):
        raise UnreadableTime(cell, 'could be hours or minutes. Write it as h:mm:ss, or give format = "%M:%S"')
    return clock[0]


def _formatted(cell: str, format: str) -> Moment:
    moment = _strptime(cell, format)
    if moment and not re.search("%[YymbBdjcxGU]", format):
        return moment.replace(tzinfo=None) - dt.datetime(1900, 1, 1)
    # A spreadsheet's own date cells arrive in ISO form, whichever way it shows them.
    if moment := moment or _iso(cell):
        return moment
    raise UnreadableTime(cell, f"does not fit format = {format!r}. Correct the cell or the format")


def _refuse_midnight(moments: dict[str, Moment]) -> None:
    """A clock that falls back by over half a day, to a time not seen before, has probably passed midnight."""
    times = {cell: time for cell, time in moments.items() if isinstance(time, dt.timedelta)}
    if times and max(times.values()) < dt.timedelta(days=1):
        for (_, before), (cell, after) in pairwise(times.items()):
            if before - after > dt.timedelta(hours=12):
                raise UnreadableTime(
                    cell,
                    "could be on the next day. Add the date, or count on past 24:00:00; "
                    'if all the times belong to one day, say so with format = "%H:%M:%S" or "%H:%M"',
                )


def _refuse_stopwatch(cells: list[str]) -> None:
    """Counted from zero in minutes or seconds, 05:30 is as likely a stopwatch's as a clock's."""
    if all(re.fullmatch(r"-?\d+:\d\d", cell) for cell in cells):
        reason = 'could be hours or minutes. Say which with format = "%H:%M" or format = "%M:%S"'
        raise UnreadableTime(cells[-1], reason)


def _below_microsecond(cell: str) -> float:
    """The seconds that Python's dates and durations leave out."""
    match = _FINE.search(cell)
    seconds = float(f"0.000000{match[1]}") if match else 0.0
    return -seconds if cell.startswith("-") else seconds


def _origin(since: dt.date | dt.time | str, moments: list[Moment], format: str | None) -> tuple[Moment, str]:
    """The moment that `since` names, and any doubt about it."""
    text, first = str(since).strip(), moments[0]
    try:
        origin = _formatted(text, format) if format and _strptime(text, format) else _moments([text])[0][text]
    except UnreadableTime:
        raise ProblemError(f"since = {text!r} is not clear. Write it as 2024-03-31, or 2024-03-31T14:30:00.") from None
    if isinstance(origin, dt.datetime) and isinstance(first, dt.datetime):
        if origin.tzinfo and not first.tzinfo:
            raise ProblemError(f"since = {text} has a time zone and the column has none. Leave the zone out.")
        if origin.tzinfo or not first.tzinfo:
            return origin, ""
        # The offset from UTC changes with the season, and the order of the rows must not choose it.
        naive, dates = origin, (moment for moment in moments if isinstance(moment, dt.datetime) and moment.tzinfo)
        zoned = origin.replace(tzinfo=min(dates, key=lambda date: abs(date.replace(tzinfo=None) - naive)).tzinfo)
        doubt = f"has a time zone. To count other tables from the same moment, write since = {zoned.isoformat()}"
        return zoned, doubt if zoned.utcoffset() else ""
    if isinstance(first, dt.datetime):
        raise ProblemError(f"since = {text} has no date, but the column has dates. Write it as 2024-03-31T14:30:00.")
    if isinstance(origin, dt.datetime):
        raise ProblemError(f"since = {text} has a date, but the column has none. Write it as 14:30:00.")
    return origin, ""


def elapsed(
    cells: list[str], since: dt.date | dt.time | str | None, unit: str, format: str | None
) -> tuple[NDArray[np.float64], str, str]:
    """The time from `since` to each cell in `unit`, NaN where missing; how they were read; and any doubt."""
    if unit not in _SECONDS:
        known = ", ".join(names[0] for names in _UNITS)
        raise ProblemError(f"{unit!r} is not a unit of time.{did_you_mean(str(unit), _SECONDS)} Use one of {known}.")
    present = [cell for cell in dict.fromkeys(cells) if not is_missing(cell)]
    if not present:
        return np.full(len(cells), np.nan), "holds no dates or times", ""
    if format:
        moments, kind = {cell: _formatted(cell, format) for cell in present}, f"times written as {format}"
    else:
        moments, kind = _moments(present)
        _refuse_midnight(moments)
    origin, doubt = (moments[present[0]], "") if since is None else _origin(since, list(moments.values()), format)
    if since is not None and not format and origin == dt.timedelta() and _SECONDS[unit] < 3600:
        _refuse_stopwatch(present)
    lag = _below_microsecond(present[0] if since is None else str(since))
    values = {}
    for cell, moment in moments.items():
        try:
            seconds = (moment - origin).total_seconds()  # type: ignore[operator, union-attr]
        except (TypeError, AttributeError, OverflowError):
            reason = f"cannot be compared with {present[0]!r}. Give every cell a date and a time zone, or none"
            raise UnreadableTime(cell, reason) from None
        values[cell] = (seconds + _below_microsecond(cell) - lag) / _SECONDS[unit]
    remark = f"holds {kind}, counted in {unit} from {origin}"
    return np.array([values.get(cell, np.nan) for cell in cells]), remark, doubt
