"""Bytes, headers and caches: everything between a sample's source and its pixels."""

from gpuaug.storage.cache.settings import Cache, as_cache
from gpuaug.storage.sources.reading import exists, list_files, list_folders, read_bytes
from gpuaug.storage.store import Counters, Request, Store, name_of, open_now

__all__ = [
    "Cache",
    "Counters",
    "Request",
    "Store",
    "as_cache",
    "exists",
    "list_files",
    "list_folders",
    "name_of",
    "open_now",
    "read_bytes",
]
