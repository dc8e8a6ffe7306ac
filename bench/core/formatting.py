"""Parsing and formatting radii, settings, durations and sizes."""

import json
import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

# An L2 radius may be over 1, though not by this much.
MAX_RADIUS = 255


def parse_eps(value: Any) -> float:
    """Return a radius in pixel units, from a number or a fraction such as "8/255"."""
    numerator, slash, denominator = str(value).partition("/")
    try:
        eps = float(numerator) / (float(denominator) if slash else 1)
    except (ValueError, ZeroDivisionError):
        if re.search(r"[./]\d+\W*,", str(value)):
            raise ValueError(f"{value!r} is several radii: give one, or all of them to --sweep") from None
        raise ValueError(f'{value!r} is not a number or a fraction such as "8/255"') from None
    if not 0 < eps < MAX_RADIUS:
        raise ValueError(f'{value} is not between 0 and 1: give a size in pixel units, such as "8/255"')
    return eps


def format_eps(eps: float) -> str:
    """Return a radius as a decimal, or as a fraction such as 8/255 if it is one and its decimal is long."""
    levels = round(eps * 255)
    decimal = f"{eps:g}"
    if len(decimal) > 6 and math.isclose(eps * 255, levels):
        return f"{levels}/255"
    return decimal


def format_value(value: Any) -> str:
    """Return a setting's value as it appears in a row's name."""
    if isinstance(value, list | tuple):
        return "+".join(map(format_value, value))
    if isinstance(value, str) and (value != value.strip() or set(value) & set(',@"')):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def format_for_set_flag(value: object) -> str:
    """Return a setting's value as it would be typed after `--set`."""
    if not isinstance(value, list | tuple):
        return "none" if value is None else str(value)
    items = [str(item) for item in value]
    return json.dumps(items, ensure_ascii=False) if any("," in item for item in items) else ",".join(items)


def split_list(text: str) -> list[str]:
    """Return the items of `a,b`, or of `["a", "b"]`, in which an item may hold a comma, as a folder's name can."""
    with suppress(ValueError, RecursionError):
        items = json.loads(text)
        if isinstance(items, list) and all(isinstance(item, str) for item in items):
            return items
    return [item.strip() for item in text.split(",") if item.strip()]


def format_setting(key: str, value: Any) -> str:
    """Return "key = value" for a reader, with a radius as a fraction and a list in brackets."""
    if isinstance(value, list | tuple):
        return f"{key} = ({', '.join(map(format_value, value))})"
    if key in ("threat.eps", "eval.eps") and value:
        return f"{key} = {format_eps(value)}"
    return f"{key} = {format_value(value)}"


def format_duration(seconds: float) -> str:
    """Return a duration in seconds, minutes or hours, whichever reads best."""
    if seconds < 100:
        return f"{seconds:.0f} s"
    if seconds < 6000:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:,.1f} h"


def pluralize(number: int, noun: str) -> str:
    """Return a number with its noun, as in "1 run" and "1,200 runs"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def show_settings(settings: dict[str, object]) -> str:
    """Return the settings as "key = value", separated by commas."""
    return ", ".join(format_setting(key, value) for key, value in settings.items())


def comma_separated(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def first_few(names: Sequence[str]) -> str:
    """Return the first few names, and a count of the rest."""
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def format_bytes(size: float) -> str:
    """Return a number of bytes in kB, MB or GB."""
    if size < 1e6:
        return f"{size / 1e3:,.0f} kB"
    return f"{size / 1e6:,.0f} MB" if size < 1e9 else f"{size / 1e9:,.1f} GB"


def split_outside_quotes(text: str, separator: str) -> list[str]:
    """Return the parts of `text` that are not blank, stripped. A separator within double quotes is text."""
    parts = re.findall(rf'(?:"(?:\\.|[^"\\])*"|[^{separator}])+', text)
    return [part.strip() for part in parts if part.strip()]


def without_quotes(text: str) -> str:
    """Return a value without the double quotes around it. Backslashes stay, since it may be a path."""
    is_quoted = text.count('"') == 2 and text[0] == text[-1] == '"'
    return text[1:-1] if is_quoted else text


def unquoted(text: str) -> str:
    """Return a setting's text without the quotes and escapes that `format_value` may have given it."""
    if text.startswith('"') and text.endswith('"'):
        with suppress(ValueError):
            return json.loads(text)
    return without_quotes(text)
