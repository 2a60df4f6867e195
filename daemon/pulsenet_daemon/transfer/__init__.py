"""Downloads and uploads between neighbours, piece by piece."""
