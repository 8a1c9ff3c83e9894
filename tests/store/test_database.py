from seamline.store.database import Database
from seamline.store.settings import ServiceSettings

NORMAL, FULL = 1, 2


def test_on_sqlite_only_the_writes_that_say_so_skip_the_flush(tmp_path):
    database, levels = Database(ServiceSettings(data_dir=tmp_path, database_url=None)), []
    for options in ({"durable": False}, {}):
        with database.write(**options) as connection:
            levels.append(connection.exec_driver_sql("PRAGMA synchronous").scalar())
    database.close()
    assert levels == [NORMAL, FULL]
