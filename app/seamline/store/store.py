"""Everything that the service keeps, behind one object."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from seamline.errors import InputError, SeamlineError, UnavailableError
from seamline.store import disk
from seamline.store.audit import Audit
from seamline.store.blobs import Blobs
from seamline.store.cache import Cache
from seamline.store.database import Database
from seamline.store.dispatch import Dispatch
from seamline.store.history import History
from seamline.store.jobs import Jobs
from seamline.store.keys import Keys
from seamline.store.metrics import Metrics
from seamline.store.migrate import check_schema, migrate
from seamline.store.objects import Objects, translated
from seamline.store.projects import Projects
from seamline.store.results import Results
from seamline.store.review import Review
from seamline.store.settings import ServiceSettings
from seamline.store.signals import Signals
from seamline.store.sources import Datasets, Models
from seamline.store.submissions import Submissions
from seamline.store.uploads import Uploads
from seamline.store.webhooks import Deliveries
from seamline.store.workers import Workers
from seamline.store.workflows import Workflows

logger = logging.getLogger(__name__)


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
        self._reserve = Path(f"{database.url.database}.reserve") if database.is_sqlite else None
        self.objects = Objects(settings)
        self.signals = Signals(database)
        self.workflows = Workflows(database)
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
            settings, database, self.signals, history, projects, self.models, self.datasets, self.workflows
        )
        self.jobs = Jobs(database, blobs, projects, history, submissions)
        self.dispatch = Dispatch(database, self.signals, history, self.metrics, self.workflows)
        self.review = Review(settings, database, history, self.workers, self.workflows, self.dispatch)
        self.results = Results(database, history, projects)
        self.cache = Cache(database, blobs)
        self.deliveries = Deliveries(database)

    @classmethod
    def open(cls, settings: ServiceSettings) -> Self:
        store = cls(settings)
        store.adjust_reserve()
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
        """Raise unless the database and the blob store answer, and this machine's disks have room."""
        self.database.check()
        self.objects.check()
        folders = (self.settings.data_dir, self.objects.folder, self._reserve and self._reserve.parent)
        with translated():
            for folder in filter(None, folders):
                disk.check_room(folder)

    def check_settings(self) -> None:
        """For a start: raise if the blob store refuses them. An outage is waited out later."""
        with contextlib.suppress(UnavailableError):
            self.objects.check()

    @contextlib.contextmanager
    def deleting(self, project: str) -> Iterator[None]:
        """Around a deletion: it then works on a full disk, and removes the files that it leaves unused."""
        self.objects.check()
        self.adjust_reserve()
        yield
        try:
            self.blobs.remove_unused(project)
        except SeamlineError as error:
            logger.error("Deleted files are left for a sweep: %s", error.detail)
        self.adjust_reserve()

    def adjust_reserve(self) -> None:
        if self._reserve is not None:
            disk.adjust_reserve(self._reserve)

    def close(self) -> None:
        self.signals.close()
        self.workflows.client.destroy()
        self.database.close()
