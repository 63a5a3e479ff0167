"""Reading labels from tables, folders and file names, and matching them to cases."""
