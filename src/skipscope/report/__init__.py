"""Results as text, plots and pages, and all that words them."""
