"""Benchmarks and the soak test. docs/performance.md has the figures and the method."""
