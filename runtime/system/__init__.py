"""The one place that calls the operating system for hardware, memory maps, leases and shared libraries."""
