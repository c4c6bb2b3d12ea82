"""Last stage: run a compiled model, on the GPU's engines or on the simulator."""
