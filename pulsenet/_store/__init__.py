"""What a node keeps on disk. Every call blocks, and everything read is checked first."""
