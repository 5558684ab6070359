"""One folder for each paper. None imports another; the trial joins them."""
