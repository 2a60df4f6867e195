"""Who is linked to whom: admission, finding members, and the tree that carries the fleet's news."""
