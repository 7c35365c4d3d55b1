"""One offline HTML page for any result."""
