"""PNG and APNG reading and writing."""
