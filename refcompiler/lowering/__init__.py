"""The passes that turn a captured graph into a functional one, made of ops that have converters."""
