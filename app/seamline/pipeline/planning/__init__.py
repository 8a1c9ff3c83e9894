"""From an analysed graph to the partitions that are built."""
