from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from seamline.errors import ConflictError, InputError, UnavailableError
from seamline.store import ServiceSettings, Store
from seamline.store.tables import metadata
from tests.store.backing import ON_SERVERS
from tests.store.fixtures import PROJECT, submit


def is_in_use(_, name, kind, reflected, counterpart):
    """DBOS has tables of its own, and revision 0006 leaves some things for the release before."""
    return not (reflected and counterpart is None and (kind == "table" or name in ("losses", "served_at")))


def test_the_migrations_make_the_tables_that_the_code_describes(store):
    with store.database.read() as connection:
        context = MigrationContext.configure(connection, opts={"include_object": is_in_use})
        assert compare_metadata(context, metadata) == []


def test_many_may_start_at_once_on_an_empty_database(open_store):
    with ThreadPoolExecutor(4) as threads:
        stores = list(threads.map(lambda _: open_store(), range(4)))
    job = submit(stores[0])
    assert stores[3].jobs.get(PROJECT, job.id) == job


def test_without_auto_migrate_missing_tables_name_the_command(open_store):
    with pytest.raises(ConflictError, match="seamline migrate"):
        open_store(auto_migrate=False)


def test_a_release_starts_on_the_tables_of_a_later_one(store, open_store):
    with store.database.write() as connection:
        connection.execute(sa.text("UPDATE alembic_version SET version_num = '9999'"))
    assert submit(open_store()).state == "queued"


@pytest.mark.skipif(ON_SERVERS, reason="about SQLite")
def test_sqlite_is_in_wal_mode(store):
    with store.database.read() as connection:
        assert connection.exec_driver_sql("PRAGMA journal_mode").scalar() == "wal"


@pytest.mark.parametrize(
    ("setting", "value"),
    [("database_url", "mysql://user:hunter2@host/db"), ("database_url", "hunter2"), ("blob_url", "ftp://x")],
)
def test_a_wrong_address_names_its_setting_and_no_password(tmp_path, setting, value):
    with pytest.raises(InputError, match=f"SEAMLINE_{setting.upper()}") as caught:
        Store(ServiceSettings(data_dir=tmp_path, **{setting: value}))
    assert "hunter2" not in caught.value.detail


def test_a_database_that_cannot_be_opened_is_an_outage(tmp_path):
    with pytest.raises(UnavailableError, match=r"SEAMLINE_DATABASE_URL.*unable to open"):
        Store.open(ServiceSettings(data_dir=tmp_path, database_url=f"sqlite:///{tmp_path}/no/such.db"))


@pytest.mark.parametrize("written", ["a.example, b.example", '["a.example", "b.example"]'])
def test_a_list_setting_is_json_or_words(monkeypatch, written):
    monkeypatch.setenv("SEAMLINE_WEBHOOK_HOSTS", written)
    assert ServiceSettings.read().webhook_hosts == ("a.example", "b.example")


def test_children_are_shown_no_secret():
    settings = ServiceSettings(database_url="postgresql://u:hunter2@h/d", webhook_secret="hunter2")
    assert "hunter2" not in settings.pipeline_config().model_dump_json() + repr(settings)
