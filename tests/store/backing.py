"""Where a test keeps its data: SQLite and a folder or, under .ci/with-servers, PostgreSQL and S3."""

import contextlib
import os
import secrets

import psycopg
import sqlalchemy as sa

from seamline.store import ServiceSettings

ON_SERVERS = "TEST_POSTGRES_URL" in os.environ


@contextlib.contextmanager
def fresh_backing(folder):
    """The SEAMLINE_* variables of an empty service."""
    variables = {"SEAMLINE_DATA_DIR": str(folder)}
    if not ON_SERVERS:
        yield variables
        return
    name, server = f"test_{secrets.token_hex(6)}", os.environ["TEST_POSTGRES_URL"]
    _administer(server, f"CREATE DATABASE {name}")
    try:
        yield variables | {
            "SEAMLINE_DATABASE_URL": sa.make_url(server).set(database=name).render_as_string(False),
            "SEAMLINE_BLOB_URL": f"s3://{os.environ['TEST_S3_BUCKET']}/{name}",
            "SEAMLINE_S3_ENDPOINT": os.environ["TEST_S3_ENDPOINT"],
            "SEAMLINE_S3_REGION": "us-east-1",
            "SEAMLINE_S3_ACCESS_KEY_ID": os.environ["TEST_S3_ACCESS_KEY_ID"],
            "SEAMLINE_S3_SECRET_ACCESS_KEY": os.environ["TEST_S3_SECRET_ACCESS_KEY"],
        }
    finally:
        _administer(server, f"DROP DATABASE {name} WITH (FORCE)")


def settings_from(variables, **changes):
    named = {name.removeprefix("SEAMLINE_").lower(): value for name, value in variables.items()}
    return ServiceSettings(**named | changes)


def _administer(server, statement):
    with psycopg.connect(server, autocommit=True) as connection:
        connection.execute(statement)
