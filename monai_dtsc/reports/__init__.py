"""Pages for people: the training report, its charts, and explanations."""
