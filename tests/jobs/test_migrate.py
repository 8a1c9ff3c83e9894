import pytest
import sqlalchemy as sa

from seamline.cli.service import migrate
from seamline.errors import ConflictError
from seamline.store import Store
from tests.store.backing import settings_from
from tests.store.fixtures import submit


def test_without_auto_migrate_only_the_command_makes_the_tables_of_dbos(backing, open_store, monkeypatch):
    with pytest.raises(ConflictError, match="seamline migrate"):
        open_store(auto_migrate=False)
    with Store(settings_from(backing)) as store, store.database.read() as connection:
        schema = None if store.database.is_sqlite else "dbos"
        assert sa.inspect(connection).get_table_names(schema) == []
    for name, value in backing.items():
        monkeypatch.setenv(name, value)
    migrate()
    store = open_store(auto_migrate=False)
    job = submit(store)
    assert store.workflows.find([job.id])[job.id].status == "ENQUEUED"
