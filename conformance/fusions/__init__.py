"""Chains of ops that compilers rewrite together."""
