"""The `mask` option: the path of each input's mask, and its values on the input's grid."""
