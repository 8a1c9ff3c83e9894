"""Tables, migrations, blobs, the queue of jobs, and retention."""

from seamline.store.settings import ServiceSettings
from seamline.store.store import Store

__all__ = ["ServiceSettings", "Store"]
