"""Finding the cases in a folder, their kinds and their patients."""
