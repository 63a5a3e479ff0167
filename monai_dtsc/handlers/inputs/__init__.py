"""Reading whatever a user's loaders yield: images, labels, further inputs, and single cases."""
