"""A trained model: its members, calibration, predictions and files."""
