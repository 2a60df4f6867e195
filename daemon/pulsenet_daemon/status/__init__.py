"""What a node says about itself and the fleet."""
