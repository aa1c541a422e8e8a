"""Running compiled plans on a card: streams, memory, graphs and libraries."""
