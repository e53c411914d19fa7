"""How work meets the hardware: batching, meshes, tracing and compiling."""
