"""Measure latency and throughput, of a plan or of any OpenAI-compatible server."""
