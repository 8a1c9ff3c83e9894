"""Jobs are DBOS workflows. `Review.match_workflows` gives one to each job that is open.

The table `builds` and these two columns serve only the release before, which keeps working during an upgrade.
"""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    # SQLite cannot give an existing column a default.
    for table, name, type in (("jobs", "losses", sa.BigInteger()), ("projects", "served_at", sa.Double())):
        op.drop_column(table, name)
        op.add_column(table, sa.Column(name, type, nullable=False, server_default="0"))
