"""What `gpuaug bench` and the repository's benchmarks share: the work, the clock, the report."""
