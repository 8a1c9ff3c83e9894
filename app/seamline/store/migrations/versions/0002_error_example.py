"""The options that a failed job's error gives as an example."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("error_example", sa.Text(), nullable=True))
