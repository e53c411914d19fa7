"""Settings declared once, as a dataclass, and read from the command line."""

import argparse
import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
SWEPT_NAMES = ("methods", "seeds")


def option(
    default: T,
    help: str,
    *,
    quick: T | None = None,
    choices: Sequence[str] | None = None,
    swept: bool = False,
    or_zero: bool = False,
) -> T:
    """Declare a field of ``Settings``, and with it the option of the same name.

    Args:
        default: A bool, a string, a positive int or float, or a tuple of one of the last three.
        help: Its line in ``--help``.
        quick: The default under ``--quick``, where that differs.
        choices: The strings allowed. For a tuple of strings, those of the default.
        swept: The field only chooses which cells run, and no trial reads it, so saved trials outlive a change to it.
            ``methods`` and ``seeds`` always are.
        or_zero: Whether a number may also be zero.
    """
    quick = default if quick is None else quick
    defaults = _show(default) if quick == default else f"{_show(default)}; with --quick {_show(quick)}"
    help = f"{help} ({defaults})" + (f"; from {_show(tuple(choices))}" if choices else "")
    argument: dict[str, Any] = {"help": help.replace("%", "%%")}  # the keywords of add_argument
    items: tuple[Any, ...] = (default,)
    if isinstance(default, tuple):
        items, argument["nargs"] = default, "+"
    if isinstance(default, bool):
        argument |= {"action": argparse.BooleanOptionalAction}
    elif isinstance(items[0], str):
        argument |= {"choices": choices or (items if items is default else None), "metavar": "NAME"}
    else:
        whole = isinstance(items[0], int)
        argument |= {"type": _number(whole=whole, or_zero=or_zero), "metavar": "N" if whole else "X"}
    return dataclasses.field(default=default, metadata={"argument": argument, "quick": quick, "swept": swept})


def _show(value: Any) -> str:
    return " ".join(map(str, value)) if isinstance(value, tuple) else str(value)


def _number(*, whole: bool, or_zero: bool = False) -> Callable[[str], float]:
    def read(text: str) -> float:
        with contextlib.suppress(ValueError):
            value = float(text)
            if (0 < value < math.inf or (or_zero and value == 0)) and (value.is_integer() or not whole):
                return int(value) if whole else value
        wanted = "a positive whole number such as 20 or 1e6" if whole else "a positive number"
        raise argparse.ArgumentTypeError(f"expected {'zero or ' if or_zero else ''}{wanted}, got {text!r}")

    return read


@dataclasses.dataclass(frozen=True)
class Settings:
    """The base of each experiment's settings. ``data_dir`` is None unless ``--data-dir`` was given."""

    data_dir: Path | None = None
    seeds: int = option(5, "runs of each configuration", quick=2)

    def public(self) -> dict[str, Any]:
        """The settings without any path of this machine."""
        return {field.name: getattr(self, field.name) for field in _declared(type(self))}

    def deciding(self) -> dict[str, Any]:
        """The settings on which a trial's outcome may depend."""
        fields = [f for f in _declared(type(self)) if not f.metadata["swept"] and f.name not in SWEPT_NAMES]
        return {"data_dir": self.data_dir and str(self.data_dir)} | {f.name: getattr(self, f.name) for f in fields}


S = TypeVar("S", bound=Settings)


def parse(name: str, settings_type: type[S], argv: Sequence[str], description: str | None) -> tuple[S, Any]:
    """Return the settings, and the options that every experiment has: quick, out, workers, fresh, widenings."""
    parser = argparse.ArgumentParser(
        prog=f"python -m experiments {name}",
        usage="%(prog)s [--quick] [--help] [options]",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--quick", action="store_true", help="a small version, for under a minute")
    add("--out", type=Path, default=Path("results"), metavar="D", help="output folder (results)")
    add("--data-dir", type=Path, metavar="D", help="read data sets from here, not from the cache")
    add("--workers", type=_number(whole=True), metavar="N", help="trials at once (one for each core or device)")
    add("--fresh", action="store_true", help="run again the trials that are already saved")
    widening = "times that a tuning grid may grow past a winner at its edge (4; with --quick 0)"
    add("--widenings", type=_number(whole=True, or_zero=True), default=4, metavar="N", help=widening)
    fields = {field.name: field for field in _declared(settings_type)}
    for key, field in fields.items():
        add("--" + key.replace("_", "-"), default=field.default, **field.metadata["argument"])
    if parser.parse_args(argv).quick:
        parser.set_defaults(widenings=0, **{key: field.metadata["quick"] for key, field in fields.items()})
    given = parser.parse_args(argv)

    values: dict[str, Any] = {
        key: tuple(dict.fromkeys(v)) if isinstance(v, list) else v for key, v in vars(given).items() if key in fields
    }
    try:
        return settings_type(data_dir=given.data_dir and given.data_dir.expanduser().resolve(), **values), given
    except ValueError as error:  # from the settings' own __post_init__
        parser.error(str(error))


def _declared(settings_type: type[Settings]) -> list[dataclasses.Field]:
    return [field for field in dataclasses.fields(settings_type) if field.metadata]
