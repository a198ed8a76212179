"""The tables. A change here needs a migration, and a saved database of the new version among the tests' fixtures.

Problems, configs, devices and environments are held as their canonical JSON, so any kernel's axes fit.
A `seq` is a number from `clock`. Writers take turns, so these numbers rise in the order of commits.
"""

import re
from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    TypeDecorator,
)

_UNSTORABLE = re.compile("[\0\ud800-\udfff]")


def storable(text: str) -> str:
    """Postgres refuses NUL, and neither database takes half of a surrogate pair."""
    return _UNSTORABLE.sub("\ufffd", text)


class _Text(TypeDecorator[str]):
    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Any) -> str | None:
        return value if value is None or (value.isascii() and "\0" not in value) else storable(value)


def _required(name: str, *details: Any, **options: Any) -> Column[Any]:
    return Column(name, *details, nullable=False, **options)


_ROW_NUMBER = BigInteger().with_variant(Integer, "sqlite")  # only INTEGER becomes SQLite's own row id

WITHDRAWN = -1.0  # the `seen` of a study that only retracted runs asked for

metadata = MetaData()

clock = Table("clock", metadata, _required("seq", BigInteger))

runs = Table(
    "runs",
    metadata,
    Column("id", _Text, primary_key=True),
    _required("seq", BigInteger, index=True),
    _required("device", _Text, index=True),
    _required("host", _Text),
    _required("command", _Text),
    _required("driver", _Text),
    _required("device_uuid", _Text),
    Column("peak_bytes_per_s", Double),
    _required("peak_flops", _Text),
    _required("started", Double, index=True),
    _required("planned", BigInteger),
    _required("done", BigInteger),
    _required("finished", Boolean),
    _required("reported", Double),
    _required("trials", BigInteger),
    _required("active", Double),
)

run_details = Table(
    "run_details",
    metadata,
    Column("run_id", _Text, ForeignKey("runs.id"), primary_key=True),
    _required("started_by", _Text),
    _required("labels", _Text),
    _required("ending", _Text),  # empty until the run says how it ended
)

# A retraction is undone, never deleted. An import brings it in before its run.
retractions = Table(
    "retractions",
    metadata,
    Column("id", _Text, primary_key=True),
    _required("run_id", _Text, index=True),
    _required("reason", _Text),
    _required("who", _Text),
    _required("created", Double),
    Column("undone_by", _Text),
    Column("undone", Double),
)

# The ids of runs and rounds that were dated in the future when they arrived.
misdated = Table("misdated", metadata, Column("id", _Text, primary_key=True))

# The peaks that a device's times are held against.
ceilings = Table(
    "ceilings",
    metadata,
    Column("device", _Text, primary_key=True),
    Column("bytes_per_s", Double),
    Column("flops_per_s", Double),
)

# Axes and spaces, which many studies share, under the hash of their text.
documents = Table("documents", metadata, Column("id", _Text, primary_key=True), _required("body", _Text))

studies = Table(
    "studies",
    metadata,
    Column("id", _Text, primary_key=True),
    _required("seq", BigInteger, index=True),  # when it was added, or `seen` last rose
    _required("kernel", _Text, index=True),
    _required("problem", _Text),
    _required("device", _Text),
    _required("environment", _Text),
    _required("axes_id", _Text, ForeignKey("documents.id")),
    _required("spaces_id", _Text, ForeignKey("documents.id")),
    _required("default_config", _Text),
    _required("bytes", BigInteger),
    _required("flops", BigInteger),
    _required("seen", Double),  # the latest of its sightings, or WITHDRAWN
    # The rest is a summary, kept up to date by every write.
    _required("revision", BigInteger, index=True),
    _required("statuses", _Text),
    _required("updated", Double),
    Column("round_id", _Text),
    Column("decision", _Text),
)

# When runs asked for each study. A batch gives a date without its run, and `run_id` is then empty.
sightings = Table(
    "sightings",
    metadata,
    Column("study_id", _Text, ForeignKey("studies.id"), primary_key=True),
    Column("run_id", _Text, primary_key=True),
    Column("seen", Double, primary_key=True, index=True),
    Index("ix_sightings_run_id", "run_id"),
)

rounds = Table(
    "rounds",
    metadata,
    Column("id", _Text, primary_key=True),
    _required("study_id", _Text, ForeignKey("studies.id"), index=True),
    _required("run_id", _Text, ForeignKey("runs.id")),
    Column("incumbent", _Text),
    _required("created", Double),
)

trials = Table(
    "trials",
    metadata,
    Column("seq", _ROW_NUMBER, primary_key=True, autoincrement=False),
    _required("id", _Text),
    _required("study_id", _Text, ForeignKey("studies.id")),
    _required("run_id", _Text, ForeignKey("runs.id")),
    Column("round_id", _Text, ForeignKey("rounds.id")),
    _required("config", _Text),
    _required("status", _Text),
    Column("median", Double),
    Column("repeatable", Boolean),
    Column("workspace_bytes", BigInteger),
    _required("created", Double),
    _required("message", _Text),
    _required("notes", _Text),
    _required("samples", LargeBinary),  # little-endian doubles
    Index("ix_trials_id", "id", unique=True),
    Index("ix_trials_study_id", "study_id", "round_id"),
)

# The decision that a quiet round last gave. `inputs` is the hash of all else that went into it.
# A release that changes how rounds are judged must empty this table.
verdicts = Table(
    "verdicts",
    metadata,
    Column("round_id", _Text, primary_key=True),
    _required("inputs", _Text),
    Column("decision", _Text),
)

# The trials that beat their device's ceilings.
implausible = Table(
    "implausible",
    metadata,
    Column("trial_id", _Text, primary_key=True),
    _required("study_id", _Text, ForeignKey("studies.id"), index=True),
    Column("round_id", _Text),
    _required("cause", _Text),
)

# One point of a benchmark with its trials. The columns before `body` repeat the parts of it that queries need.
comparisons = Table(
    "comparisons",
    metadata,
    Column("seq", _ROW_NUMBER, primary_key=True, autoincrement=False),
    _required("run_id", _Text, ForeignKey("runs.id")),
    _required("id", _Text),
    _required("series_id", _Text),  # the hash of the benchmark's name, the device and the options
    _required("point_id", _Text),
    _required("sha", _Text, index=True),
    _required("dirty", Boolean),
    _required("noisy", Boolean),
    _required("committed", Double),
    _required("created", Double),
    _required("trials", BigInteger),
    _required("body", _Text),  # the record's JSON, with a count in place of each list of samples
    _required("samples", LargeBinary),  # little-endian doubles: the yardstick's, then each trial's
    Index("ix_comparisons_id", "id", unique=True),
    # It answers the lists of series, commits and points without reading the rows, which are wide.
    Index(
        "ix_comparisons_series_id", "series_id", "sha", "dirty", "point_id", "noisy", "committed", "created", "run_id"
    ),
)

builds = Table(
    "builds",
    metadata,
    Column("id", _Text, primary_key=True),
    _required("seq", BigInteger, index=True),
    _required("target", _Text, index=True),  # the hash of the problem, architecture and environment
    _required("body", _Text),
)

rules = Table(
    "rules",
    metadata,
    Column("id", _ROW_NUMBER, primary_key=True, autoincrement=False),
    _required("kind", _Text),
    _required("kernel", _Text),
    _required("config", _Text),
    Column("problem", _Text),
    Column("device", _Text),
    _required("reason", _Text),
    _required("who", _Text),
    _required("created", Double),
    Column("lifted_by", _Text),
    Column("lifted", Double),
)

release_tables = Table(
    "release_tables",
    metadata,
    Column("sha256", _Text, primary_key=True),
    _required("body", LargeBinary),  # zlib
)

releases = Table(
    "releases",
    metadata,
    Column("number", _ROW_NUMBER, primary_key=True, autoincrement=False),
    Column("name", _Text, index=True, unique=True),
    _required("sha256", _Text, ForeignKey("release_tables.sha256")),
    _required("entries", BigInteger),
    _required("note", _Text),
    _required("who", _Text),
    _required("created", Double),
    Column("restores", BigInteger),
)

tokens = Table(
    "tokens",
    metadata,
    Column("hash", _Text, primary_key=True),
    _required("name", _Text),
    _required("role", _Text),
    _required("created", Double),
    Column("revoked", Double),
)

sign_ins = Table(
    "sign_ins",
    metadata,
    Column("hash", _Text, primary_key=True),  # of the key in the browser's cookie
    _required("token_hash", _Text, ForeignKey("tokens.hash"), index=True),
    _required("expires", Double),
)

# What jobs called, as they handed it in. A row of the kind `origin` says instead where a sweep found a kernel.
recordings = Table(
    "recordings",
    metadata,
    Column("id", _Text, primary_key=True),
    _required("seq", BigInteger, index=True),
    _required("name", _Text),
    _required("who", _Text),
    _required("created", Double),
    _required("kind", _Text),
    _required("summary", _Text),  # JSON
    _required("calls", LargeBinary),  # JSON under zlib, as is the next
    _required("launches", LargeBinary),
)

deliveries = Table("deliveries", metadata, Column("destination", _Text, primary_key=True), _required("seq", BigInteger))
