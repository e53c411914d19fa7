"""How work meets the hardware: batching, meshes and loops."""
