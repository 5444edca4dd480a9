"""Initialization methods, which choose the centres that a fit starts from.

To add a method, write a function from `InitContext` to centres and list it in `registry`.
"""
