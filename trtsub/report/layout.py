"""Plain text that is safe to print, whatever a model names its nodes."""

from collections.abc import Iterable, Sequence

from rich.cells import cell_len

from trtsub.errors import printable


def lines_of(lines: Iterable[str]) -> str:
    return "\n".join(map(printable, lines))


def table(rows: Sequence[Sequence[object]], left: Sequence[int] = (0,)) -> list[str]:
    """The columns in `left` are aligned left, and the others right."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]

    def padded(column: int, cell: str) -> str:
        gap = " " * (widths[column] - cell_len(cell))
        return cell + gap if column in left else gap + cell

    return ["  ".join(padded(*each) for each in enumerate(row)).rstrip() for row in cells]


def amount(count: float | None, unit: str = "") -> str:
    if count is None:
        return "unknown"
    for prefix in ("", "k", "M", "G", "T"):
        if count < 999.5 or prefix == "T":
            break
        count /= 1000
    return f"{count:.3g} {prefix}{unit}".rstrip()


def share(fraction: float) -> str:
    """A share in percent. It is never rounded to 100% or 0% unless it is exactly that."""
    if 0.9995 <= fraction < 1:
        return ">99.9%"
    return "<0.1%" if 0 < fraction < 0.0005 else f"{fraction:.1%}"


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
