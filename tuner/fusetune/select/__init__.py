"""From trials to winners, tables and advice. Importing this loads no database library."""

from fusetune.select.csv import replay_csv, trials_csv
from fusetune.select.diff import Change, Pair, TableDiff, compare, diff_tables
from fusetune.select.explanation import Answer, Candidate, Explanation, explain, look_up
from fusetune.select.export import build_table, decide
from fusetune.select.layouts import LayoutCost, layout_costs
from fusetune.select.nearest import Coverage, Regret, coverage, regret
from fusetune.select.publishing import Review, publish, review
from fusetune.select.summary import METRICS, Cell, Summary, geometric_mean, pivot, sort_rows, summarize
from fusetune.stats.statistics import Interval, median_interval, ratio_interval
from fusetune.stats.verdict import MARGIN, Comparisons, Decision, judge
from fusetune_core.moved import renamed

__getattr__ = renamed(__name__)

__all__ = [
    "MARGIN",
    "METRICS",
    "Answer",
    "Candidate",
    "Cell",
    "Change",
    "Comparisons",
    "Coverage",
    "Decision",
    "Explanation",
    "Interval",
    "LayoutCost",
    "Pair",
    "Regret",
    "Review",
    "Summary",
    "TableDiff",
    "build_table",
    "compare",
    "coverage",
    "decide",
    "diff_tables",
    "explain",
    "geometric_mean",
    "judge",
    "layout_costs",
    "look_up",
    "median_interval",
    "pivot",
    "publish",
    "ratio_interval",
    "regret",
    "replay_csv",
    "review",
    "sort_rows",
    "summarize",
    "trials_csv",
]
