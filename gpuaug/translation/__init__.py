"""Other libraries' pipelines, as gpuaug's transforms."""
