# Worker processes on this machine. Unlike with the default thread pool, the job continues if a
# file crashes its decoder.
class: LocalCluster
scale: 2
kwargs:
  threads_per_worker: 2
