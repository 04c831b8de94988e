"""`make card`: everything that needs a GPU, within a fixed time.

| Module | Job |
|---|---|
| `__main__` | the stages, in order |
| `stages` | runs one in a process group of its own, and says how it ended |
| `progress` | what a stage's process tells the command as it goes |
| `pytest_progress` | the stages of tests |
| `measure`, `rows`, `training` | the stages of benchmarks |
| `report` | the report and the plot |
"""
