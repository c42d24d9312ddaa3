"""Benchmarks against TRL. docs/performance.md gives the method."""
