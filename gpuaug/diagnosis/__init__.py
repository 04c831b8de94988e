"""Why a loader is slow, and what its batches look like."""

from gpuaug.diagnosis.pictures import preview, show
from gpuaug.diagnosis.profiling import profile
from gpuaug.diagnosis.watching import diagnose

__all__ = ["diagnose", "preview", "profile", "show"]
