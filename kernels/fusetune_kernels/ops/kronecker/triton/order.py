"""Numbers the squares of a lower triangle, so that those which run together share their inputs in L2."""

import triton
import triton.language as tl


@triton.jit
def _by_rows(number: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    row = ((tl.sqrt(8.0 * number + 1.0) - 1.0) * 0.5).to(tl.int32)
    row += ((row + 1) * (row + 2) // 2 <= number).to(tl.int32)  # the square root is approximate
    row -= (row * (row + 1) // 2 > number).to(tl.int32)
    return row, number - row * (row + 1) // 2


@triton.jit
def in_groups(number: tl.tensor, GROUP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A row and a column, in whole groups of GROUP squares a side. Some lie above the diagonal or past the last row."""
    row, column = _by_rows(number // (GROUP * GROUP))
    return row * GROUP + number % GROUP, column * GROUP + number // GROUP % GROUP


@triton.jit
def in_bands(number: tl.tensor, side: tl.tensor, GROUP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A row and a column, with none to skip: down the columns of a band of GROUP rows, then its diagonal end."""
    row, _ = _by_rows(number)
    top = row // GROUP * GROUP
    height = tl.minimum(side - top, GROUP)
    within = number - top * (top + 1) // 2
    past = within - top * height
    end_row, end_column = _by_rows(tl.maximum(past, 0))
    return top + tl.where(past < 0, within % height, end_row), tl.where(past < 0, within // height, top + end_column)


def count_in_groups(side: int, group: int) -> int:
    return count_in_bands(-(-side // group)) * group**2


def count_in_bands(side: int) -> int:
    return side * (side + 1) // 2
