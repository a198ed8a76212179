"""Adds the comparisons of benchmarks."""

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
        ["series_id", "sha", "dirty", "point_id", "noisy", "committed", "created"],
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
        *(sa.Column(name, sa.Text, nullable=False) for name in ("name", "who", "summary")),
        sa.Column("created", sa.Double, nullable=False),
        sa.Column("body", sa.LargeBinary, nullable=False),
    )
