"""Running compiled plans on the host: threads, memory and libraries."""
