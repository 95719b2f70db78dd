"""The benchmarks behind perf/run. `catalog` says what is measured."""
