"""Keep inference hosts on a trainer's newest weights, bit for bit."""
