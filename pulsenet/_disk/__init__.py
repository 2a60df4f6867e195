"""Small tools over Linux files: exact reads, durable writes, blob files and leases."""
