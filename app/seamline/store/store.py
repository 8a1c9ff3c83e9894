"""Everything that the service keeps, behind one object."""

from __future__ import annotations

from typing import Self

from seamline.errors import InputError, UnavailableError
from seamline.store.audit import Audit
from seamline.store.blobs import Blobs
from seamline.store.builds import Builds
from seamline.store.cache import Cache
from seamline.store.database import Database
from seamline.store.history import History
from seamline.store.jobs import Jobs
from seamline.store.keys import Keys
from seamline.store.metrics import Metrics
from seamline.store.migrate import check_schema, migrate
from seamline.store.objects import Objects
from seamline.store.projects import Projects
from seamline.store.queue import Queue
from seamline.store.results import Results
from seamline.store.settings import ServiceSettings
from seamline.store.signals import Signals
from seamline.store.sources import Datasets, Models
from seamline.store.submissions import Submissions
from seamline.store.uploads import Uploads
from seamline.store.webhooks import Deliveries
from seamline.store.workers import Workers


class Store:
    """Its calls block, and are safe from any thread. An outage raises `UnavailableError`."""

    def __init__(self, settings: ServiceSettings) -> None:
        """Touches no server. `Store.open` also makes sure of the tables."""
        try:
            settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            settings.scratch_dir.mkdir(exist_ok=True)
        except OSError as error:
            raise InputError(
                f"Cannot use {settings.data_dir} for data: {error.strerror}. Choose another --data-dir."
            ) from None
        self.settings = settings
        self.database = database = Database(settings)
        self.objects = Objects(settings)
        self.signals = Signals(database)
        self.metrics = Metrics(database)
        self.workers = Workers(database)
        self.projects = projects = Projects(database, settings)
        self.blobs = blobs = Blobs(database, self.objects)
        self.models = Models(database, blobs, projects)
        self.datasets = Datasets(database, blobs, projects)
        self.uploads = Uploads(database, blobs)
        self.keys = Keys(database)
        self.audit = Audit(database)
        history = History(self.signals, self.metrics)
        submissions = Submissions(
            settings, database, self.signals, history, projects, self.models, self.datasets
        )
        self.jobs = Jobs(database, blobs, projects, history, submissions)
        self.queue = Queue(settings, database, self.signals, history, self.metrics, self.workers)
        self.results = Results(database, history, projects)
        self.builds = Builds(database, self.signals)
        self.cache = Cache(database, blobs)
        self.deliveries = Deliveries(database)

    @classmethod
    def open(cls, settings: ServiceSettings) -> Self:
        store = cls(settings)
        try:
            (migrate if settings.auto_migrate else check_schema)(store.database)
        except BaseException as error:
            store.close()
            if isinstance(error, UnavailableError):
                # Only an operator reads this, so it may name the host and the user.
                cause = str(getattr(error.__cause__, "orig", error)).partition("\n")[0]
                raise UnavailableError(f"Cannot use the database (SEAMLINE_DATABASE_URL): {cause}") from None
            raise
        return store

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def check(self) -> None:
        """Raise `UnavailableError` unless the database and the blob store answer."""
        self.database.check()
        self.objects.check()

    def close(self) -> None:
        self.signals.close()
        self.database.close()
