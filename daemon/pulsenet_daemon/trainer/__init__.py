"""What only the trainer's node does: it signs versions, invitations and merged patches."""
