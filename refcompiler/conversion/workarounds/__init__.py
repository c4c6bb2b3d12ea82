"""What conversion does to avoid the faults of a TensorRT library.

`table.py` names each fault. Conversion asks `Network.needs(name, *values)` where one can arise.
Every build then checks that none slipped through: `hazards.py` reads the network's layers, and
`inspection.py` reads the built engine.
"""
