"""Where bytes come from: local files, archives and servers."""
