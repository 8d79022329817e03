"""The compiler: fusion, tiling and scheduling of graphs, and the trace that defers work to it."""
