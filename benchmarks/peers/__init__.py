"""The workloads in other libraries, each written as its own documentation advises."""
