"""Tools over Linux: exact reads, durable writes, leases and the thread pool."""
