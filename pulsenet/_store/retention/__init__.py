"""What a node keeps within its disk limit, and what it gives up first."""
