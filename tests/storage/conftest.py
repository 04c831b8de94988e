from tests.storage.helpers import drive, server, short_pauses  # noqa: F401
