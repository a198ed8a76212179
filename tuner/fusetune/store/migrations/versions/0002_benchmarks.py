"""Adds benchmarks, sign-ins, recordings, and what is known of runs besides their trials.

No old table changes. `store/upgrading.py` then fills the new ones.
"""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "comparisons",
        sa.Column("seq", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True, autoincrement=False),
        sa.Column("run_id", sa.Text, sa.ForeignKey("runs.id"), nullable=False),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("id", "series_id", "point_id", "sha")),
        *(sa.Column(name, sa.Boolean, nullable=False) for name in ("dirty", "noisy")),
        *(sa.Column(name, sa.Double, nullable=False) for name in ("committed", "created")),
        sa.Column("trials", sa.BigInteger, nullable=False),
        sa.Column("body", sa.Text, nullable=False),
        sa.Column("samples", sa.LargeBinary, nullable=False),
    )
    op.create_index("ix_comparisons_id", "comparisons", ["id"], unique=True)
    op.create_index("ix_comparisons_sha", "comparisons", ["sha"])
    op.create_index(
        "ix_comparisons_series_id",
        "comparisons",
        ["series_id", "sha", "dirty", "point_id", "noisy", "committed", "created", "run_id"],
    )
    op.create_table(
        "sign_ins",
        sa.Column("hash", sa.Text, primary_key=True),
        sa.Column("token_hash", sa.Text, sa.ForeignKey("tokens.hash"), nullable=False, index=True),
        sa.Column("expires", sa.Double, nullable=False),
    )
    op.create_table(
        "recordings",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("seq", sa.BigInteger, nullable=False, index=True),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("name", "who", "kind", "summary")),
        sa.Column("created", sa.Double, nullable=False),
        *(sa.Column(name, sa.LargeBinary, nullable=False) for name in ("calls", "launches")),
    )
    op.create_table(
        "run_details",
        sa.Column("run_id", sa.Text, sa.ForeignKey("runs.id"), primary_key=True),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("started_by", "labels", "ending")),
    )
    op.create_table(
        "retractions",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("run_id", sa.Text, nullable=False, index=True),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("reason", "who")),
        sa.Column("created", sa.Double, nullable=False),
        sa.Column("undone_by", sa.Text),
        sa.Column("undone", sa.Double),
    )
    op.create_table("misdated", sa.Column("id", sa.Text, primary_key=True))
    op.create_table(
        "ceilings",
        sa.Column("device", sa.Text, primary_key=True),
        *(sa.Column(name, sa.Double) for name in ("bytes_per_s", "flops_per_s")),
    )
    op.create_table(
        "sightings",
        sa.Column("study_id", sa.Text, sa.ForeignKey("studies.id"), primary_key=True),
        sa.Column("run_id", sa.Text, primary_key=True),
        sa.Column("seen", sa.Double, primary_key=True, index=True),
    )
    op.create_index("ix_sightings_run_id", "sightings", ["run_id"])
    op.create_table(
        "verdicts",
        sa.Column("round_id", sa.Text, primary_key=True),
        sa.Column("inputs", sa.Text, nullable=False),
        sa.Column("decision", sa.Text),
    )
    op.create_table(
        "implausible",
        sa.Column("trial_id", sa.Text, primary_key=True),
        sa.Column("study_id", sa.Text, sa.ForeignKey("studies.id"), nullable=False, index=True),
        sa.Column("round_id", sa.Text),
        sa.Column("cause", sa.Text, nullable=False),
    )
