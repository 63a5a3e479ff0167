"""Encoders that others publish, on Hugging Face or in a folder, and what any encoder computes at several depths."""
