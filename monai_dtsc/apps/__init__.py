"""What a user runs: the bundles' glue, the command line, studies, the report and export."""
