"""Moving pieces between neighbours: asking for them, passing them on, and pacing the uplink."""
