from tests.store.fixtures import backing, open_store, store

__all__ = ["backing", "open_store", "store"]
