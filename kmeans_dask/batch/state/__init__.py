"""The files in a job's state directory: the journal, the blobs, the lock and the heartbeat."""
