"""Each module times the product beside a baseline on the same work. docs/speed.md has the runs."""
