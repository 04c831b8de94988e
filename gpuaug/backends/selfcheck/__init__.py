"""The self-check: each path is tried on this machine, in a subprocess, against the CPU's result."""
