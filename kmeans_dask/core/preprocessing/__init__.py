"""The stage between an input's pixels and the values that are clustered."""
